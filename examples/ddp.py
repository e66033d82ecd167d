"""DistributedDataParallel on every GPU, or on two CPU processes. Run it with: python -m examples.ddp"""

import os

import torch
from timm.layers import convert_sync_batchnorm
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import branchify
from examples import toy


def work(rank: int, processes: int) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    distributed.init_process_group("nccl" if on_gpu else "gloo", rank=rank, world_size=processes)
    torch.manual_seed(0)
    ensemble = branchify.transform(toy.backbone(), input_size=toy.INPUT_SIZE).to(device)
    if on_gpu:
        # SyncBatchNorm needs GPUs. torch's own converter would drop the activation inside timm's norms.
        torch.cuda.set_device(device)
        ensemble = convert_sync_batchnorm(ensemble)
    model = DistributedDataParallel(ensemble)

    data = toy.dataset(256, seed=0)
    sampler = DistributedSampler(data)
    criterion = branchify.SelfDistillationLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, nesterov=True)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(data, batch_size=32 // processes, sampler=sampler):
            optimizer.zero_grad()
            # Through the wrapper, or the gradients are not synchronised.
            criterion(model(images.to(device), members=True), labels.to(device)).backward()
            optimizer.step()

    if rank == 0:
        images, labels = toy.dataset(128, seed=1).tensors
        probs = ensemble.eval()(images.to(device)).softmax(-1)
        print(f"accuracy {branchify.metrics.accuracy(probs, labels):.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    count = torch.cuda.device_count() or 2
    torch.multiprocessing.spawn(work, (count,), count)
