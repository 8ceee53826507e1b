import pytest

from rankup.host import settings


@pytest.fixture
def read(tmp_path):
    return lambda **env: settings.read({"NCCL_CONF_FILE": str(tmp_path / "user.conf"), **env}, tmp_path)


def test_the_environment_wins_over_the_user_s_file_and_that_over_the_system_s(read, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nccl.conf").write_text("NCCL_ALGO=Tree\nNCCL_PROTO=LL\nNCCL_DEBUG=WARN\n# NCCL_NET=IB\n")
    (tmp_path / "user.conf").write_text("NCCL_ALGO=Ring\nNCCL_PROTO=Simple\n")
    found = read(NCCL_ALGO="NVLS")
    assert found.known["NCCL_ALGO"] == settings.Setting("NVLS", settings.ENVIRONMENT)
    assert found.known["NCCL_PROTO"] == settings.Setting("Simple", str(tmp_path / "user.conf"))
    assert found.known["NCCL_DEBUG"] == settings.Setting("WARN", str(tmp_path / "etc/nccl.conf"))
    assert ("NCCL_NET" in found.known, found.mistakes) == (False, ())


@pytest.mark.parametrize("line", ["export NCCL_DEBUG=INFO", "NCCL_DEBUG = INFO"])
def test_a_shell_line_in_a_file_has_no_effect(read, tmp_path, line):
    (tmp_path / "user.conf").write_text(line)
    assert "NCCL_DEBUG" not in read().known
    assert "does not set NCCL_DEBUG" in read().mistakes[0]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("NCCL_SOCKET_IFNAMES", "NCCL_SOCKET_IFNAME"),
        ("NCCL_P2P_DISABLED", "NCCL_P2P_DISABLE"),
        ("NCCL_DISABLE_P2P", "NCCL_P2P_DISABLE"),
        ("NCL_DEBUG", "NCCL_DEBUG"),
        ("TORCH_NCCL_BLOCKING_WAITS", "TORCH_NCCL_BLOCKING_WAIT"),
        ("TORCH_DIST_USE_NCCL_2", "TORCH_DIST_USE_NCCL2"),
        ("GLOO_SOCKET_IFNAM", "GLOO_SOCKET_IFNAME"),
    ],
)
def test_a_misspelt_name(read, name, meant):
    (mistake,) = read(**{name: "1"}).mistakes
    assert name in mistake
    assert mistake.endswith(f" {meant}")


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("NCCL_DEBUG", "DEBUG", "info"),
        ("NCCL_DEBUG_SUBSYS", "INIT NET", "^init,NET"),
        ("NCCL_P2P_DISABLE", "true", "1"),
        ("TORCH_NCCL_BLOCKING_WAIT", "on", "True"),
        ("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", "long", "600"),
        ("TORCH_DIST_USE_NCCL2", "false", "0"),
        ("NCCL_CTA_POLICY", "NONE", "zero|EFFICIENCY"),
        ("NCCL_CTA_POLICY", "ZERO,EFFICIENCY", "2"),
        ("NCCL_BUFFSIZE", "4M", "0x400000"),
        ("NCCL_P2P_LEVEL", "NVLINK", "NVL"),
        ("NCCL_SOCKET_IFNAME", "eth0, eth1", "^=lo,docker0"),
        ("NCCL_SOCKET_FAMILY", "ipv4", "AF_INET"),
        ("GLOO_SOCKET_IFNAME", "^lo", "eth0,eth1"),
    ],
)
def test_an_invalid_value(read, name, bad, good):
    assert f"{name}={bad!r} is not" in read(**{name: bad}).mistakes[0]
    assert read(**{name: good}).mistakes == ()


def test_the_variables_of_plugins_and_images_are_no_mistake_and_stay_private(read):
    found = read(
        NCCL_VERSION="2.21.5-1", NCCL_FASTRAK_IFNAME="eth1", NCCL_UCX_TLS="rc", NCCL_API_KEY="secret"
    )
    assert (found.mistakes, set(found.known)) == ((), {"NCCL_CONF_FILE", "NCCL_VERSION"})


def test_the_key_that_encrypts_nccl_stays_private(read):
    assert "hunter2" not in repr(read(TORCH_NCCL_ENCRYPTION_PSK="hunter2", NCCL_ENCRYPTION_PSK="hunter2"))
