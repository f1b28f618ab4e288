"""The roles and flags that every launcher renders."""

from distrl.launch.plan import LOOPBACK, Address, Counts, plan


def lines(counts, address_of):
    return {role.name: " ".join(role.arguments(None)) for role in plan(counts, address_of)}


def test_on_one_host_no_role_listens_for_others():
    assert lines(Counts(collectors=2), lambda _: Address(LOOPBACK, 9)) == {
        "replay": "--port=9",
        "train": "--server=127.0.0.1:9",
        "collect-0": "--server=127.0.0.1:9 --task=0",
        "collect-1": "--server=127.0.0.1:9 --task=1",
        "eval": "--server=127.0.0.1:9",
    }


def test_on_several_hosts_each_role_is_given_the_addresses_that_it_needs():
    counts = Counts(collectors=2, learners=2, shards=2, workers=2, env_hosts=2, has_eval=False)
    asked = []

    def address_of(role):
        asked.append(role.name)
        return Address(f"{role.kind[0]}{role.index}", 9)

    found = lines(counts, address_of)
    assert len(found) == 2 + 4 + 4 + 2
    assert asked == [name for name in found if not name.startswith("env")]
    assert found["replay-1"] == "--port=9 --listen=all"
    assert found["train-2"] == "--server=r0:9,r1:9 --policies=2/2 --worker=0 --workers=t2:9,t3:9 --listen=all"
    assert found["env-3"] == "--collector=c0:9,c1:9 --task=3"
    assert found["collect-1"] == "--server=r0:9,r1:9 --client_port=9 --task=1"
