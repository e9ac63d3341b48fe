"""A 10 GB model's digest on a card, beside that card's measured read bandwidth."""

import torch
from harness import alternate, record, skip

from gpuprobe_weight_check import WeightChecker

NAME = "weights digest of a 10 GB model, of the card's read bandwidth"
# A layer of an 8B Llama: attention, MLP and norms.
LAYER = [
    (4096, 4096),
    (1024, 4096),
    (1024, 4096),
    (4096, 4096),
    *[(14336, 4096)] * 3,
    (4096,),
    (4096,),
]
LAYERS = 23


def main():
    if not torch.cuda.is_available():
        skip(NAME, "no CUDA card")
        return
    sizes = [torch.Size(shape).numel() for shape in LAYER]
    if torch.cuda.mem_get_info()[0] < 2.1 * sum(sizes) * LAYERS:
        skip(NAME, "the card has under 10.5 GB free")
        return
    memory = torch.empty(LAYERS, sum(sizes), dtype=torch.bfloat16, device="cuda").normal_()
    model = torch.nn.ModuleList(
        torch.nn.ParameterList(t.view(s) for t, s in zip(row.split(sizes), LAYER, strict=True))
        for row in memory
    )
    checker = WeightChecker(lambda: model)
    # Both end by bringing their result to the host, so wall time covers the card's work.
    rivals = {"read": lambda: int(memory.view(torch.int64).sum()), "digest": checker.checksum}
    alternate(rivals, 2)
    times = alternate(rivals, 21)
    speeds = {name: memory.nbytes / seconds / 1e9 for name, seconds in times.items()}
    detail = f"{speeds['digest']:.0f} of {speeds['read']:.0f} GB/s, {torch.cuda.get_device_name()}"
    record(NAME, times["read"] / times["digest"], at_least=0.85, detail=detail)


if __name__ == "__main__":
    main()
