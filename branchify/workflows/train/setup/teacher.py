"""A model that the branches learn from, in place of their own mean."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from branchify._utils.introspect import private_copy, unwrap
from branchify.core.info import ModelInfo
from branchify.core.preprocessing import Preprocessing
from branchify.core.running import run_batch
from branchify.core.task import Task
from branchify.data.folders import name_key
from branchify.data.labelled import LabelledData
from branchify.errors import BranchifyError
from branchify.workflows.preprocessing import StatedPreprocessing, known_preprocessing
from branchify.workflows.train.setup.outputs import output_shape, task_for


@dataclass(frozen=True)
class Teacher:
    model: nn.Module
    task: Task
    students: Preprocessing
    own: Preprocessing

    @classmethod
    def checked(
        cls, given: nn.Module, dataset: LabelledData, students: Preprocessing, outputs: int
    ) -> "Teacher":
        model = private_copy(unwrap(given)).float().eval()
        own = known_preprocessing(model, StatedPreprocessing()) or students
        if dataset.has_masks or own.input_size[0] != students.input_size[0]:
            own = StatedPreprocessing(students.input_size).over(own)
        task = task_for(model, dataset, own.input_size, "The teacher")
        if (theirs := output_shape(model, own.input_size)[0]) != outputs:
            raise BranchifyError(f"The teacher has {theirs} outputs, and the model {outputs}. Match them.")
        names = [name_key(str(name)) for name in ModelInfo.of(model).class_names or dataset.classes]
        if names != list(map(name_key, dataset.classes)):
            raise BranchifyError(
                "The teacher has other classes than the data, or another order of them. Give one that was "
                "trained on these classes, or correct its class_names."
            )
        return cls(model, task, students, own)

    def logits(self, inputs: Tensor) -> Tensor:
        """For the student's inputs, which it sees at its own size and scale."""
        if self.own != self.students:
            black = self.students.normalise(torch.zeros_like(inputs[:1, :, :1, :1]))
            white = self.students.normalise(torch.full_like(black, 255))
            pixels = 255 * (inputs - black) / (white - black)
            resized = F.interpolate(pixels, self.own.input_size[1:], mode="bilinear", antialias=True)
            inputs = self.own.normalise(resized)
        return run_batch(self.model, inputs.contiguous(), self.task).logits
