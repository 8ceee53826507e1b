import sys

DIAL = "import socket; socket.create_connection(('node0',7000),1)"


def test_hosts_reach_each_other_by_name_until_a_firewall_stops_them(make_hosts, start, hold_port):
    server, client = make_hosts(2)
    assert client.sh("hostname").strip() == "node1"
    hold_port(server, 7000)
    assert start(sys.executable, "-c", DIAL, host=client).wait() == 0
    server.allow_inbound_only(7001)
    assert start(sys.executable, "-c", DIAL, host=client).wait() == 1


def test_hosts_have_no_way_out(make_hosts):
    (host,) = make_hosts(1)
    assert "default" not in host.sh("ip route")
