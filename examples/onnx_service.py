"""Label images with a file from `deploy` or an exported predictor, and pass on the rest. It needs no torch.

Usage: python examples/onnx_service.py model.onnx photo.jpg ...
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def is_plain(image):
    """One opaque picture, with 8 bits a channel. Pillow calls 16-bit colours RGB too, but for their tiles."""
    is_deep = image.mode[0] in "IF" or any(";16" in str(tile.args) for tile in image.tile)
    has_pages = getattr(image, "n_frames", 1) > 1 and image.format != "MPO"
    return not (is_deep or has_pages or image.has_transparency_data)


def covering(size, image):
    """The least size of the image's shape that covers `size`, rounded as timm rounds it."""
    if size[0] == size[1]:
        return tuple(int(size[0] * side / min(image.size)) for side in image.size)
    ratio = min(image.width / size[0], image.height / size[1])
    return round(image.width / ratio), round(image.height / ratio)


class Service:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.classes = json.loads(metadata.get("class_names", "null"))
        self.preprocessing = json.loads(metadata["preprocessing"])

    def decide(self, file):
        names = [output.name for output in self.session.get_outputs()]
        outputs = self.session.run(names, {self.session.get_inputs()[0].name: self.prepare(file)[None]})
        out = {name: output[0] for name, output in zip(names, outputs, strict=True)}
        classes = self.classes or range(len(out["probs"]))
        if out["accept"]:
            return {"label": classes[out["label"]], "confidence": round(float(out["confidence"]), 3)}
        if not out.get("known", True):  # older files lack it
            return {"label": None, "unknown": True}
        return {"label": None, "ask_about": [classes[index] for index in out["label_set"].nonzero()[0]]}

    def prepare(self, file):
        """The preprocessing of training. Images that need steps which this example lacks are refused."""
        settings = self.preprocessing
        channels, height, width = settings["input_size"]
        crop_mode = settings.get("crop_mode", "center")
        with Image.open(file) as opened:
            if crop_mode == "border" or not is_plain(opened):
                raise ValueError(f"{file} needs steps that this example leaves out. Use branchify.predict.")
            image = ImageOps.exif_transpose(opened).convert("L" if channels == 1 else "RGB")

        # Scale the image to the input with its margin, then cut out the centre.
        size = int(width / settings["crop_pct"]), int(height / settings["crop_pct"])
        if crop_mode == "center":
            size = covering(size, image)
        if max(size[0] / width, size[1] / height) > 100:
            raise ValueError(f"{file} is a long strip, of which the crop would keep next to nothing.")
        image = image.resize(size, Image.Resampling[settings["interpolation"].upper()])
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        pixels = np.atleast_3d(image.crop((left, top, left + width, top + height))) / 255
        return ((pixels - settings["mean"]) / settings["std"]).transpose(2, 0, 1).astype(np.float32)


if __name__ == "__main__":
    service = Service(sys.argv[1])
    for file in sys.argv[2:]:
        print(json.dumps({"image": file, **service.decide(file)}))
