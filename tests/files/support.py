"""Change a saved file as someone else might."""

import json

from safetensors import safe_open
from safetensors.torch import load_file, save_file


def edit_metadata(path, edit):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    edit(metadata)
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, metadata)


def edit_model(path, edit):
    def edit_description(metadata):
        model = json.loads(metadata["branchify.model"])
        edit(model)
        metadata["branchify.model"] = json.dumps(model)

    edit_metadata(path, edit_description)
