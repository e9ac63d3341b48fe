"""Mixed-precision training on a card."""

import torch

model = torch.nn.Linear(512, 512).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
for _ in range(10):
    with torch.autocast("cuda"):
        loss = model(torch.randn(64, 512, device="cuda")).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
