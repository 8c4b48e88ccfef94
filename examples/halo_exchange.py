"""Heat spreads over a plate whose rows are shared among the ranks. It needs NumPy and no torch.

mpiexec -n 2 python examples/halo_exchange.py
"""

import numpy as np

import ringlet


def exchange(comm: ringlet.Communicator, grid: np.ndarray) -> None:
    """Fill the first and last rows from the neighbours. At the plate's edges they stay."""
    above = comm.rank - 1 if comm.rank > 0 else None
    below = comm.rank + 1 if comm.rank < comm.size - 1 else None
    comm.sendrecv(grid[-1], grid[1], src=below, dst=above)
    comm.sendrecv(grid[0], grid[-2], src=above, dst=below)


def relax(grid: np.ndarray) -> None:
    """One Jacobi step: each inner cell becomes the mean of its four neighbours."""
    grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4


def main(rows: int = 101, columns: int = 64, steps: int = 200) -> None:
    plate = np.zeros((rows + 2, columns))
    plate[0] = plate[:, 0] = 100.0
    with ringlet.connect() as comm:
        own_rows = len(range(comm.rank, rows, comm.size))
        comm.scan(np.array(own_rows), exclusive=True, out=(first := np.array(0)))
        grid = plate[first : first + own_rows + 2].copy()
        for _ in range(steps):
            exchange(comm, grid)
            relax(grid)
        strips = comm.gather_object(grid[1:-1], root=0)

    if strips is not None:
        for _ in range(steps):
            relax(plate)
        assert np.array_equal(np.vstack(strips), plate[1:-1])
        print(f"{len(strips)} ranks agree with one: the mean temperature is {plate.mean():.3f}")


if __name__ == "__main__":
    main()
