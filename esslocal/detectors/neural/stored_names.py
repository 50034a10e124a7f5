"""The names in `model.npz` and in ONNX exports, which must not change with the code's names."""

import re

ONNX_INPUT_NAMES = "image", "scale", "min_score"
ONNX_OUTPUT_NAMES = "boxes", "scores", "classes", "rois", "roi_scores", "mask_logits"
"""The graph's names for the fields of `Prediction`, in order."""

_STORED_NAME_BY_LAYER = {
    # Network
    "convnet.to_stride_4": "dense_stage.stem",
    "convnet.to_stride_8": "dense_stage.lateral",
    "dense_head": "dense_stage",
    "roi_head": "box_stage",
    # VisionTransformer
    "patch_embed": "embed",
    "pos_embed": "positions",
    "prefix_tokens": "prefix",
    "blocks": "layers",
    "layer_scale": "gains",
    "norm1": "before_attention",
    "norm2": "before_mlp",
    "attn.qkv": "qkv",
    "attn.proj": "attended",
    "mlp.fc1": "widen",
    "mlp.fc2": "narrow",
    # DenseHead and RoIHead
    "classifier": "classify",
    # DenseHead
    "input_norm": "standardise",
    "feature_projection": "project",
    "affinity_projection": "relate",
    "upsample": "enlarge",
    "fine_lateral": "lateral.2",
    "fusion": "fuse",
    "box_regressor": "measure",
    "linear_classifier": "linear",
    "coarse_box_regressor": "rough",
    "presence_classifier": "presence",
    "fine_projection": "fine",
    "detail_projection": "detail",
    # RoIHead
    "roi_convs": "local",
    "roi_embedding": "summarise",
    "profile_predictor": "profiles",
    "context_projection": "inform",
    "mask_predictor": "paint",
}
_LAYER_PATTERN = re.compile(rf"\b({'|'.join(map(re.escape, _STORED_NAME_BY_LAYER))})\b")


def to_stored_name(key: str) -> str:
    """Convert a key of the network's `state_dict` to the name of its array in `model.npz`."""
    if key.startswith("convnet.stages."):  # These are timm's names.
        return key
    return _LAYER_PATTERN.sub(lambda match: _STORED_NAME_BY_LAYER[match[0]], key)
