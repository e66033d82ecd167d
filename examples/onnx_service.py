"""Label images with an exported predictor, and pass on the doubtful ones. It needs no torch.

Usage: python examples/onnx_service.py model.onnx photo.jpg ...
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


class Service:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.classes = json.loads(metadata["class_names"])
        self.preprocessing = json.loads(metadata["preprocessing"])

    def decide(self, file):
        names = ["label", "confidence", "accept", "label_set"]
        outputs = self.session.run(names, {"images": self.prepare(file)[None]})
        label, confidence, accept, label_set = (output[0] for output in outputs)
        if accept:
            return {"label": self.classes[label], "confidence": round(float(confidence), 3)}
        return {"label": None, "ask_about": [self.classes[index] for index in label_set.nonzero()[0]]}

    def prepare(self, file):
        """The preprocessing of training, for 8-bit images with no transparency and a centre crop."""
        settings = self.preprocessing
        channels, height, width = settings["input_size"]
        with Image.open(file) as opened:
            if opened.mode not in ("L", "RGB") or settings.get("crop_mode", "center") != "center":
                raise ValueError(f"{file} needs steps that this example leaves out. Use branchify.predict.")
            image = ImageOps.exif_transpose(opened).convert("L" if channels == 1 else "RGB")

        # Scale the image until it covers the input with its margin, then cut out the centre.
        covered = int(width / settings["crop_pct"]), int(height / settings["crop_pct"])
        ratio = min(image.width / covered[0], image.height / covered[1])
        whole = round if height != width else lambda side: int(side + 1e-6)
        size = whole(image.width / ratio), whole(image.height / ratio)
        image = image.resize(size, Image.Resampling[settings["interpolation"].upper()])
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        pixels = np.atleast_3d(image.crop((left, top, left + width, top + height))) / 255
        return ((pixels - settings["mean"]) / settings["std"]).transpose(2, 0, 1).astype(np.float32)


if __name__ == "__main__":
    service = Service(sys.argv[1])
    for file in sys.argv[2:]:
        print(json.dumps({"image": file, **service.decide(file)}))
