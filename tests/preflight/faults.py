"""Faults for test hosts. Each takes the hosts, and may return an environment for the job."""

MASTER_PORT = 29500


def only_the_master_port_open(hosts):
    for host in hosts:
        host.allow_inbound_only(MASTER_PORT)


def workers_closed(hosts):
    hosts[0].allow_inbound_only(MASTER_PORT)
    for host in hosts[1:]:
        host.allow_inbound_only()


def hostname_on_loopback(hosts):
    for host in hosts:
        host.resolve(host.name, "127.0.1.1")


def no_such_interface(hosts):
    return {"GLOO_SOCKET_IFNAME": "ens5"}


def duplicate_bridge_address(hosts):
    for host in hosts:
        host.sh("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0")
    return {"GLOO_SOCKET_IFNAME": "docker0"}


def mtu_black_hole(hosts):
    for host in hosts:
        host.sh("ip link set eth0 mtu 9000 gso_max_segs 1")
        host.nft(
            "table inet path { chain small { type filter hook prerouting priority 0; "
            "iif eth0 meta length > 1500 drop; }; }"
        )


def drop_calls(host, source):
    host.nft(
        "table inet link { chain input { type filter hook input priority 0; "
        f"ip saddr {source.address} ct state new drop; }}; }}"
    )


# Those that `rankup run` must repair: the number of hosts, and the cause.
REPAIRABLE = {
    only_the_master_port_open: (2, "peer-unreachable"),
    workers_closed: (3, "peer-unreachable"),
    hostname_on_loopback: (2, "hostname-unresolved"),
    no_such_interface: (2, "wrong-interface"),
    duplicate_bridge_address: (2, "wrong-interface"),
}
