"""A trainer sends its weights to an inference server, loses it, and goes on with a new one.

    python examples/sync_weights.py

The two are separate programs. They share nothing but a store's address.
"""

import subprocess
import sys

import torch
import torch.distributed as dist

import ringlet

TRAINER, SERVER = 0, 1
HOST = "127.0.0.1"
PROMPT = torch.ones(8)


def sync(model: torch.nn.Module, group: dist.ProcessGroup) -> None:
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), group=group, group_src=TRAINER)


def serve(port: int) -> None:
    model = torch.nn.Linear(8, 1).requires_grad_(False)
    group = ringlet.process_group(ringlet.Store(HOST, port), SERVER, 2, timeout="60s")
    try:
        while True:
            sync(model, group)
            dist.send(model(PROMPT), group=group, group_dst=TRAINER)
    except ringlet.PeerLostError:
        print("server: the trainer has left")


def start_server(store: ringlet.Store) -> tuple[subprocess.Popen[bytes], dist.ProcessGroup]:
    server = subprocess.Popen([sys.executable, __file__, str(store.port)])
    return server, ringlet.process_group(store, TRAINER, 2, timeout="60s")


def publish(model: torch.nn.Module, group: dist.ProcessGroup) -> float:
    """Send the weights, and return the server's answer to the prompt."""
    sync(model, group)
    dist.irecv(answer := torch.empty(1), group=group, group_src=SERVER).wait()
    torch.testing.assert_close(answer, model(PROMPT))
    return answer.item()


def train() -> None:
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    store = ringlet.Store(HOST, 0, is_master=True)
    server, group = start_server(store)
    for step in range(6):
        inputs = torch.randn(256, 8)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()
        if step == 3:
            server.kill()
            server.wait()
        try:
            answer = publish(model, group)
        except ringlet.PeerLostError as error:
            print(f"step {step}: {str(error).splitlines()[0]}")
            group.shutdown()
            server, group = start_server(store)
            answer = publish(model, group)
        print(f"step {step}: the server with pid {server.pid} answers {answer:.2f}")
    group.shutdown()
    raise SystemExit(server.wait())


if __name__ == "__main__":
    serve(int(sys.argv[1])) if sys.argv[1:] else train()
