"""Time OpenCV's upright SURF for `features.py`, in a Python whose OpenCV still has it.

Takes an `.npz` of grey images and a number of repeats. Prints JSON: the version, and the least
seconds and the keypoint count for each image.
"""

import json
import sys
import time

import cv2
import numpy as np

cv2.setNumThreads(1)
surf = cv2.xfeatures2d.SURF_create(100, 4, 3, extended=False, upright=True)
seconds, counts = [], []
for grey in np.load(sys.argv[1]).values():
    times = []
    for _ in range(int(sys.argv[2])):
        start = time.process_time()
        keypoints, _ = surf.detectAndCompute(grey, None)
        times.append(time.process_time() - start)
    seconds.append(min(times))
    counts.append(len(keypoints))
print(json.dumps({"version": cv2.__version__, "seconds": seconds, "counts": counts}))
