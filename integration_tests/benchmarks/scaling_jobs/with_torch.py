"""The MLP under PyTorch DDP, on the cores that our launcher gives each rank."""

import json
import os
import time

import torch
from torch import distributed, nn

STEPS, ROWS = 48, 2048
rank, size = (int(os.environ.get(f"KERAS_DIST_{n}", n != "RANK")) for n in ("RANK", "WORLD_SIZE"))
torch.set_num_threads(1)
hidden = [part for width in (256, 384, 384) for part in (nn.Linear(width, 384), nn.ReLU())]
model = nn.Sequential(*hidden, nn.Linear(384, 10))
if size > 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{os.environ['KERAS_DIST_CACHE_DIR']}/store"
    distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
x, y = torch.randn(STEPS * ROWS // size, 256), torch.randint(10, (STEPS * ROWS // size,))
times = []
for _ in range(5):
    started = time.perf_counter()
    for rows in torch.randperm(len(x)).view(STEPS, -1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    times.append(1000 * (time.perf_counter() - started) / STEPS)
print(json.dumps(times[1:]))
