"""What networks do to TCP flows: cap each far below the link, reset one, or alter their bytes."""

import shutil

from hosts.namespaces import SEARCH_PATH

TC, NFT = (shutil.which(name, path=SEARCH_PATH) for name in ("tc", "nft"))
LINK_MBIT = 1600
CLASSES = 64
FIRST_CLASS = 16


def limit(host, *, flow_mbit=None, slow_mbit=None, link_mbit=LINK_MBIT, interface="eth0"):
    """Caps what `host` sends: in all, for each flow, and for a quarter of the flows.

    Flows fall into classes by their ports, so two may share a cap.
    """
    add = f"class add dev {interface} parent"
    commands = [
        f"qdisc add dev {interface} root handle 1: htb default {FIRST_CLASS:x}",
        f"{add} 1: classid 1:1 htb rate {link_mbit}mbit burst 256k cburst 256k quantum 65536",
    ]
    for number in range(CLASSES if flow_mbit else 1):
        cap = (slow_mbit if number % 4 == 3 else None) or flow_mbit or link_mbit
        commands.append(
            f"{add} 1:1 classid 1:{FIRST_CLASS + number:x} htb rate 1mbit ceil {cap}mbit "
            "cburst 128k quantum 65536"
        )
    host.run(TC, "-batch", "-", script="\n".join(commands))
    if flow_mbit:
        choice = f"jhash tcp sport . tcp dport mod {CLASSES} offset {0x10000 + FIRST_CLASS}"
        chain = f"chain out {{ type filter hook output priority 0; meta priority set {choice}; }}"
        host.run(NFT, "-f", "-", script=f"table inet caps {{ {chain}; }}")


def reset(host, port, remote_port):
    """Answers each packet of one of `host`'s flows with a reset, whichever way it goes."""
    rules = {"output": (port, remote_port), "input": (remote_port, port)}
    chains = (
        f"chain {hook} {{ type filter hook {hook} priority 0; "
        f"tcp sport {source} tcp dport {destination} "
        "tcp flags & rst == 0 reject with tcp reset; };"
        for hook, (source, destination) in rules.items()
    )
    host.run(NFT, "-f", "-", script=f"table inet firewall {{ {' '.join(chains)} }}")


def corrupt(host, offset):
    """Overwrites a few bytes at `offset` in the payload of each packet that `host` sends."""
    # An IPv4 header takes 20 bytes, and TCP's with its timestamps 32.
    where = f"meta length > {56 + offset} @th,{8 * (32 + offset)},32"
    rule = f"meta l4proto tcp {where} set 0x55aa55aa"
    chain = f"chain out {{ type filter hook output priority 0; {rule}; }}"
    host.run(NFT, "-f", "-", script=f"table inet corrupt {{ {chain}; }}")
