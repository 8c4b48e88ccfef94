"""Compare ringlet with Gloo on hosts whose links have a delay.

The hosts are network namespaces, so this takes root, and Debian's iproute2, vde-switch and
vde-wirefilter. Options that it does not know go to `ringlet bench`.

The delay comes from a program that copies every packet, which also limits bandwidth: compare the
libraries with each other, not with a real network.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hosts import namespaces

TOOLS = ["vde_switch", "wirefilter"]


def start(network, command, **how):
    process = network.enter_context(subprocess.Popen(command, **how))
    network.callback(process.kill)
    return process


def delay_link(network, host, milliseconds):
    """Lead the host's link through two taps, with the delay between them in both directions."""
    near, far, bridge = (f"{role}{host.number}" for role in ("near", "far", "wire"))
    network.switch.ip(
        f"link add name {bridge} up type bridge",
        *(f"tuntap add {tap} mode tap" for tap in (near, far)),
        f"link set {host.port()} master {bridge}",
        f"link set {near} master {bridge} up txqueuelen 10000",
        f"link set {far} master br0 up txqueuelen 10000",
    )
    others = (peer for peer in network.hosts if peer is not host)
    host.ip(*(f"neighbour add {h.address()} dev eth0 lladdr {h.mac('eth0')}" for h in others))
    # Both programs read commands from their input, and end when it does.
    quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    hub = network.directory / bridge
    start(network, network.switch.command(TOOLS[0], "--hub", "--tap", near, "--sock", hub), **quiet)
    deadline = time.monotonic() + 10
    while not (hub / "ctl").exists():
        if time.monotonic() > deadline:
            sys.exit("vde_switch did not start")
        time.sleep(0.01)
    wire = [TOOLS[1], "-v", f"{hub}:tap://{far}", "-d", milliseconds]
    start(network, network.switch.command(*wire), **quiet)


def run_bench(network, options):
    """Run `ringlet bench` with a rank on each host, and return rank 0's report."""
    rendezvous = {
        "MASTER_ADDR": network.hosts[0].address(),
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(len(network.hosts)),
        # Gloo would use the address that the host's name resolves to, which is loopback.
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
    }
    bench = [sys.executable, "-m", "ringlet", "bench", "--compare=gloo", "--json", *options]
    ranks = [
        start(
            network,
            host.command(*bench),
            env=os.environ | rendezvous | {"RANK": str(host.number)},
            stdout=subprocess.PIPE,
        )
        for host in network.hosts
    ]
    report = ranks[0].stdout.read()
    if any(rank.wait() for rank in ranks):
        sys.exit("ringlet bench failed")
    return json.loads(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--hosts", type=int, default=4, help="(default: %(default)s)")
    parser.add_argument(
        "--delay", type=float, default=1, help="ms on each host's link, each way (default: 1)"
    )
    parser.add_argument("--sizes", default="8,1K,64K,256K,1M,4M,16M", help="(default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7, help="(default: %(default)s)")
    arguments, options = parser.parse_known_args()
    if not all(map(shutil.which, TOOLS)):
        sys.exit("install vde-switch and vde-wirefilter, which make the delay")
    if reason := namespaces.unavailable():
        sys.exit(reason)
    with namespaces.Network(arguments.hosts) as network:
        for host in network.hosts:
            delay_link(network, host, f"{arguments.delay:g}")
        options = [f"--sizes={arguments.sizes}", *options]
        reports = [run_bench(network, options) for _ in range(arguments.rounds)]
    print(f"{arguments.hosts} hosts, {arguments.delay:g} ms on each link, {reports[0]['dtype']}")
    print_medians(reports)


def print_medians(reports):
    cases = {}
    for row in (row for report in reports for row in report["results"]):
        case = cases.setdefault((row["collective"], row["bytes"]), {"ringlet": [], "gloo": []})
        case[row["backend"]].append(row["seconds"] * 1e3)
    print(f"{'collective':<16}{'bytes':>12}{'ringlet, ms':>14}{'Gloo, ms':>12}  Gloo/ringlet")
    for (collective, size), case in cases.items():
        ours, theirs = map(statistics.median, case.values())
        ratios = [gloo / ringlet for ringlet, gloo in zip(*case.values(), strict=True)]
        spread = f"{theirs / ours:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{collective:<16}{size:>12}{ours:>14.1f}{theirs:>12.1f}  {spread}")


if __name__ == "__main__":
    main()
