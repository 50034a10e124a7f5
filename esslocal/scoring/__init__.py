"""Evaluation metrics and error analysis, computed from detections and ground truth."""
