"""Settings as people type them."""

import math
from datetime import timedelta

import numpy as np
import pytest
import torch.distributed as dist

import ringlet
from harness import run_processes
from ringlet._core import seconds
from ringlet._options import make_config, unknown_variables


def in_force(**options):
    return dict(make_config("", [], 0, ringlet.Options(**options)).settings())


@pytest.mark.parametrize(
    ("option", "typed", "meant"),
    [
        ("socket_ifname", ["eth0", "eth1"], "eth0,eth1"),
        ("socket_ifname", ("eth0",), "eth0"),
        ("socket_ifname", " eth0, eth1,", "eth0,eth1"),
        ("socket_ifname", [], "auto"),
        ("port_range", [30000, 30100], "30000-30100"),
        ("transport", '"TCP"', "tcp"),
        ("warn_after", "off", "off"),
        ("warn_after", False, "off"),
        ("warn_after", math.inf, "off"),
        ("warn_after", timedelta(minutes=2), "120s"),
        ("slot_size", "64 KiB", "65536"),
        ("threads", 4, "4"),
        ("threads", " '16' ", "16"),
        ("threads", "Auto", "auto"),
        ("streams", 8, "8"),
        ("streams", ' "16"\n', "16"),
        ("streams", "AUTO", "auto"),
        ("kernel_copy", False, "off"),
        ("kernel_copy", "No", "off"),
        ("kernel_copy", "1", "auto"),
    ],
)
def test_an_option_and_its_variable_mean_the_same(option, typed, meant, monkeypatch):
    assert in_force(**{option: typed})[option] == meant
    if isinstance(typed, str):
        monkeypatch.setenv(f"RINGLET_{option.upper()}", typed)
        assert in_force()[option] == meant


def test_options_beat_our_variables_which_beat_gloos(monkeypatch):
    monkeypatch.delenv("RINGLET_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "a")
    assert in_force()["socket_ifname"] == "a"
    monkeypatch.setenv("RINGLET_SOCKET_IFNAME", "b")
    assert in_force()["socket_ifname"] == "b"
    assert in_force(socket_ifname="c")["socket_ifname"] == "c"


def test_a_bad_value_names_its_source_and_what_is_allowed(monkeypatch):
    with pytest.raises(ValueError, match=r'^the option `transport` is "ib", but must be auto or'):
        in_force(transport="ib")
    monkeypatch.setenv("RINGLET_TRANSPORT", "udp")
    with pytest.raises(ValueError, match=r'^RINGLET_TRANSPORT is "udp", but must be auto or tcp$'):
        in_force()


def test_a_secret_means_the_same_however_it_was_pasted(monkeypatch):
    def key(secret):
        monkeypatch.setenv("RINGLET_SECRET", secret)
        return make_config("", [], 0, None).secret_key()

    secret = "sixteen letters!"
    assert key(secret) == key(f"{secret}\r\n") == key(f' "{secret}" ') != key(secret.upper())


@pytest.mark.parametrize(
    ("secret", "words"), [("fifteen letters", "too short"), (" ", "empty"), ("\udcff" * 20, "text")]
)
def test_a_secret_that_is_not_safe_is_refused_and_not_shown(secret, words, monkeypatch):
    monkeypatch.setenv("RINGLET_SECRET", secret)
    with pytest.raises(ValueError, match=f"^RINGLET_SECRET is .*{words}") as caught:
        in_force()
    assert "fifteen" not in str(caught.value)


@pytest.mark.parametrize("threads", [0, -1, 257, 1.5, "many", True])
def test_a_number_of_threads_is_whole_and_bounded(threads):
    with pytest.raises(ValueError, match="must be a number from 1 to 256, or auto"):
        in_force(threads=threads)


def test_a_variable_that_is_not_utf8_is_not_taken_for_unset(monkeypatch):
    monkeypatch.setenv("RINGLET_TRANSPORT", "tcp\udca0")
    with pytest.raises(ValueError, match="RINGLET_TRANSPORT"):
        in_force()


@pytest.mark.parametrize("backend", ["cpu:gloo, cuda:ringlet", "cpu:ringlet, cuda:gloo"])
def test_a_blank_in_a_backend_string_is_named(backend, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def main(rank):
        with pytest.raises(ValueError, match="the blank in ' cuda'"):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    run_processes(1, main)


@pytest.mark.parametrize(("op", "result"), [("SUM", 8), (" Max ", 6), ("b_or", 6), ("B-AND", 2)])
def test_an_op_is_a_choice(op, result):
    def main(rank):
        ringlet.connect().all_reduce(array := np.array([2 + 4 * rank]), op)
        return array[0]

    assert ringlet.run_threads(2, main) == [result] * 2


def test_timeouts():
    for typed in (30, 30.0, "30", "30s", " 0.5 MIN", timedelta(seconds=30)):
        assert seconds(typed) == 30
    assert seconds("off") == seconds(math.inf) == math.inf
    for typed in (-1, math.nan, "-1s", "soon", timedelta(seconds=-1)):
        with pytest.raises(ValueError, match="`timeout` is"):
            seconds(typed)
    assert ringlet.connect(rank=0, size=1, timeout="30s").size == 1
    assert ringlet.run_threads(1, lambda rank: 7, timeout="off") == [7]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("RINGLET_REPLACE_GLO", "RINGLET_REPLACE_GLOO"),
        ("ringlet_transport", "RINGLET_TRANSPORT"),
        ("RINGLET_IFNAME", "RINGLET_SOCKET_IFNAME"),
        ("RINGLET_TIMEOUT", "RINGLET_HOST_TIMEOUT"),
        ("RINGLET_DEBUG", None),
        ("RINGLET_LOG_LEVEL", None),
    ],
)
def test_a_name_is_suggested_only_if_it_is_close(name, meant, monkeypatch):
    monkeypatch.setenv(name, "1")
    [complaint] = unknown_variables()
    assert complaint.startswith(f"{name} is not a setting")
    assert f"did you mean {meant}?" in complaint if meant else "did you mean" not in complaint
