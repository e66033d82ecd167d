"""A LightningModule. Run it with: python -m examples.lightning_module"""

import lightning
import torch
from torch.utils.data import DataLoader

import branchify
from examples import toy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.ensemble = branchify.transform(toy.backbone(), input_size=toy.INPUT_SIZE)
        self.criterion = branchify.SelfDistillationLoss()

    def training_step(self, batch):
        images, labels = batch
        return self.criterion(self.ensemble(images, members=True), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", branchify.metrics.accuracy(self.ensemble(images).softmax(-1), labels))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9, nesterov=True)
        scheduler = branchify.schedules.cifar(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        max_epochs=4, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(
        Classifier(),
        DataLoader(toy.dataset(256, seed=0), batch_size=32, shuffle=True),
        DataLoader(toy.dataset(128, seed=1), batch_size=128),
    )
    print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
