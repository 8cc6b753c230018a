"""CPU, memory and disk, on real process trees."""

import pytest

MIB = 2**20


def channel(result, monitor, name):
    return result["monitors"][monitor]["channels"][name]


def test_a_parent_and_eight_idle_forks_count_once(watch):
    result = watch("""
import os, time
held = b"x" * 2**30
for _ in range(8):
    if not os.fork():
        time.sleep(1.5)
        os._exit(0)
for _ in range(8):
    os.wait()
""")
    assert result["metrics"]["peak_memory"]["value"] == pytest.approx(2**30, rel=0.1)
    assert channel(result, "memory", "used")["p95"] == pytest.approx(2**30, rel=0.1)


def test_what_forks_hold_alone_adds_up(watch):
    result = watch("""
import os, time
(done, ready), (gone, alive) = os.pipe(), os.pipe()
for _ in range(3):
    if not os.fork():
        held = b"x" * 100 * 2**20
        os.write(ready, b".")
        os.close(alive)
        os.read(gone, 1)
        os._exit(0)
for _ in range(3):
    os.read(done, 1)
time.sleep(1)
""")
    assert result["metrics"]["peak_memory"]["value"] == pytest.approx(310 * MIB, rel=0.1)


def test_a_peak_between_samples_is_caught(watch):
    source = "import time; held = b'x' * 500 * 2**20; del held; time.sleep(2.2)"
    result = watch(source, "--monitor-rate", 0.5)
    assert channel(result, "memory", "used")["peak"] == pytest.approx(510 * MIB, rel=0.05)


@pytest.mark.parametrize(
    ("children", "seconds", "waited_for"), [(1, 0.8, True), (40, 0.02, True), (2, 0.4, False)]
)
def test_busy_children_have_their_cpu_time(watch, children, seconds, waited_for):
    result = watch(f"""
import os, time
ended, alive = os.pipe()
for _ in range({children}):
    if not os.fork():
        while time.process_time() < {seconds}:
            pass
        os._exit(0)
    if {waited_for}:
        os.wait()
os.close(alive)
os.read(ended, 1)
print(time.process_time())
""")
    expected = pytest.approx(children * seconds + float(result["printed"]), rel=0.1)
    assert result["metrics"]["cpu_time"]["value"] == expected
    assert channel(result, "cpu", "cores")["total"] == expected


def test_a_small_program_is_not_given_the_agents_memory(watch):
    result = watch("import time; time.sleep(0.5)")
    assert MIB < result["metrics"]["peak_memory"]["value"] < 15 * MIB


def test_bytes_written_by_a_child_are_counted(watch, tmp_path):
    result = watch(f"""
import os
if not os.fork():
    with open({str(tmp_path / "file")!r}, "wb") as file:
        file.write(bytes(2**23))
    print(dict(line.split(": ") for line in open("/proc/self/io"))["write_bytes"], flush=True)
    os._exit(0)
os.wait()
""")
    written = channel(result, "disk", "written")["total"]
    assert written == pytest.approx(int(result["printed"]), abs=MIB)
