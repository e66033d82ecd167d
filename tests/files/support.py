"""Change a saved file as someone else might, who also mends its checksum."""

import json

from safetensors import safe_open
from safetensors.torch import load_file

from branchify.files.tensor_files import CHECKSUM_KEY, with_checksum


def edit_metadata(path, edit):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    edit(metadata)
    del metadata[CHECKSUM_KEY]
    path.write_bytes(
        with_checksum({key: tensor.clone() for key, tensor in load_file(path).items()}, metadata)
    )


def edit_model(path, edit):
    def edit_description(metadata):
        model = json.loads(metadata["branchify.model"])
        edit(model)
        metadata["branchify.model"] = json.dumps(model)

    edit_metadata(path, edit_description)
