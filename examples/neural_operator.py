"""A Fourier neural operator that is split over space on one team, and trained with DDP on another.

    mpirun -n 4 python examples/neural_operator.py --space 2

The ranks lie in rows. Those of a row share each field, and each holds the weights of its own modes. Those of a column
hold the same weights, see different samples, and average their gradients with DDP. The operator learns one step of
Burgers' equation. Rank 0 then repeats the training alone, to check that the losses do not depend on the split.
"""

import argparse
import math

import torch

import shmem
import shmem.torch

MODES, CHANNELS, LAYERS, SAMPLES = (8, 8), 6, 2, 12
VISCOSITY, TIME = 0.1, 0.3


class Operator(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, plan: shmem.fft.Plan) -> None:
        super().__init__()
        self.plan = plan
        torch.manual_seed(0)  # every rank draws all weights, and keeps its own
        whole = torch.randn(LAYERS, CHANNELS, CHANNELS, *plan.output.global_shape, dtype=torch.complex128) / CHANNELS
        self.spectral = torch.nn.Parameter(whole[(..., *plan.output.slices)].clone())
        widths = [1, *[CHANNELS] * (LAYERS + 1), 1]
        self.pointwise = torch.nn.ModuleList(map(torch.nn.Linear, widths, widths[1:])).double()

    def forward(self, u: torch.Tensor) -> torch.Tensor:
        lift, *mixes, project = self.pointwise
        v = lift(u[..., None])  # sample, x, y, channel
        for weights, mix in zip(self.spectral, mixes, strict=True):
            spectrum = shmem.torch.forward(self.plan, v.movedim(-1, 1))
            mixed = shmem.torch.backward(self.plan, (spectrum[:, :, None] * weights).sum(1))
            v = torch.nn.functional.gelu(mixed.movedim(1, -1) + mix(v))
        return project(v)[..., 0]


def samples(plan: shmem.fft.Plan) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's blocks of smooth random fields, and of the same fields a step later."""
    kx, ky = map(torch.from_dlpack, plan.wavenumbers("float64"))
    noise = torch.from_dlpack(plan.input.normal(1, batch=(SAMPLES,)))
    spectrum = shmem.torch.forward(plan, noise) * (plan.shape[0] / 4) / (1 + kx**2 + ky**2)
    u = shmem.torch.backward(plan, spectrum)
    change = -0.5j * kx * shmem.torch.forward(plan, u * u)
    return u, shmem.torch.backward(plan, (spectrum + TIME * change) * torch.exp(-VISCOSITY * TIME * (kx**2 + ky**2)))


def train(row: shmem.Team, column: shmem.Team, arguments: argparse.Namespace) -> list[float]:
    """Returns the mean square error over all samples and points at each step."""
    with shmem.fft.Plan(row, (arguments.points,) * 2, "float64", modes=MODES) as plan:
        u, target = (each[column.rank :: column.size] for each in samples(plan))
        model = Operator(plan).to(u.device)
        for shared in model.pointwise.parameters():  # each rank of the row has the gradient from its own points
            shared.register_hook(lambda gradient: shmem.torch.allreduce(row, gradient))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        if column.size > 1:
            model = torch.nn.parallel.DistributedDataParallel(model)
        if arguments.compile:
            model = torch.compile(model)

        losses = []
        for _ in range(arguments.steps):
            optimizer.zero_grad()
            share = (model(u) - target).square().sum() / (SAMPLES * arguments.points**2)
            (column.size * share).backward()  # shmem sums the ranks' gradients, but DDP averages them
            optimizer.step()
            losses.append(shmem.torch.allreduce(column, shmem.torch.allreduce(row, share.detach())).item())
        return losses


def main(world: shmem.Team) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--space", type=int, default=math.gcd(world.size, 2), help="the ranks that share a field")
    parser.add_argument("--points", type=int, default=16, help="along each axis")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    arguments = parser.parse_args()
    if arguments.space < 1 or world.size % arguments.space or arguments.steps < 2:
        parser.error(f"--space must divide the {world.size} ranks, and --steps must be at least 2")

    row, column = world.split_2d(arguments.space)
    shmem.torch.init_process_group(column)
    losses = train(row, column, arguments)
    torch.distributed.destroy_process_group()

    if alone := world.split_strided(0, 1, 1):
        difference = max(abs(a / b - 1) for a, b in zip(losses, train(alone, alone, arguments), strict=True))
        print(f"{row.size} ranks to a field, {column.size} replicas: loss {losses[0]:.6f} -> {losses[-1]:.6f}")
        print(f"relative difference from one rank {difference:.1e}")
        if not (losses[-1] < losses[0] and difference < 1e-6):
            raise SystemExit("the loss should fall, and be the same as on one rank")


if __name__ == "__main__":
    with shmem.init() as world:
        main(world)
