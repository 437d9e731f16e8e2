"""Poison records, corrupt checkpoints and restore rules, on a simulated cluster with virtual time."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

import tidegate as tg
from faults.simulated_jobs import Database, PartitionedSource, StrictSink
from tidegate.cluster.simulation import Fault, SimulatedLatencies
from tidegate.cluster.simulation.faults import FaultInjector
from tidegate.cluster.simulation.scheduler import EventScheduler
from tidegate.cluster.simulation.simulated_cluster import KILLED_STATUS, SimulatedCluster
from tidegate.runtime.home import HomeDirectory
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.status import TERMINAL_STATES

RECORDS = [(n % 5, n) for n in range(400)]


def build_sum_job(name="sums", function=lambda record: record, records=RECORDS, size="50ms", **options):
    job = tg.Job("job", **{"parallelism": 2, "checkpoint_every": "20ms", "batch_size": 5} | options)
    rows = job.read(PartitionedSource([records]), time=1, time_unit="ms", max_delay="0s").map(function).name("check")
    rows.key_by(0).window(tg.Tumbling(size)).sum(1).name(name).write(StrictSink())
    return job


class SimulatedClusterFixture:
    """A simulated cluster, controlled through client requests."""

    def __init__(self, directory):
        self.scheduler, self.checkpoint_directory = (
            EventScheduler(0, SimulatedLatencies()),
            directory / "checkpoints/job",
        )
        self.cluster = SimulatedCluster(self.scheduler, HomeDirectory(directory), None, hosts=1, slots=2)
        self.database = StrictSink.database = Database()

    def submit_job(self, job, fresh=False, **start):
        spec, self.cluster.executable_plan = job._build_job_spec()
        return self.send_request(m.SubmitJob(replace(spec, fresh=fresh), m.RestoreOptions(**start)))

    def send_request(self, request):
        try:
            return self.cluster.send_request(request)
        except tg.TidegateError as error:
            if "does not respond" not in str(error):
                raise
        self.scheduler.run_events(0.5)
        return self.cluster.send_request(m.GetJobStatus("job"))

    def wait_for_status(self, predicate=lambda job: job.state in TERMINAL_STATES):
        for _ in range(100_000):
            if predicate(job := self.send_request(m.GetJobStatus("job")).job):
                return job
            assert job.state not in TERMINAL_STATES, job.error
            self.scheduler.run_events(0.01 if job.state == "running" else 0.1)
        raise AssertionError(f"The job is still {job.state}.")

    def run_for_checkpoints(self, job, checkpoints=5, **start):
        first = self.submit_job(job, **start).job.last_checkpoint or 0
        return self.wait_for_status(lambda job: (job.last_checkpoint or 0) >= first + checkpoints)

    def assert_exact_output(self):
        assert self.wait_for_status().state == "finished"
        windows = [(key, sum(range(start + key, start + 50, 5))) for key in range(5) for start in range(0, 400, 50)]
        assert sorted(self.database.visible.elements()) == sorted(map(repr, windows))


@pytest.fixture
def simulation(tmp_path):
    simulation = SimulatedClusterFixture(tmp_path)
    yield simulation
    simulation.cluster.release_locks()


def test_new_leader_recovers_a_job_that_the_former_leader_resumed(simulation):
    simulation.run_for_checkpoints(build_sum_job(batch_size=1), 2)
    simulation.send_request(m.CancelJob("job"))
    former_leader = simulation.cluster.leader
    simulation.cluster.start_managers()
    simulation.scheduler.run_events(1)
    simulation.run_for_checkpoints(build_sum_job(batch_size=1), 1, resume=True)  # On the existing connection.
    former_leader.exit_process(-9)
    simulation.scheduler.run_events(1)

    simulation.assert_exact_output()


def fail_on_poison_record(record):
    return record[0], record[1] + 0 // (record[1] - 123)


def test_poison_record_fails_job_and_fixed_job_resumes(simulation):
    simulation.submit_job(build_sum_job(function=fail_on_poison_record))

    job = simulation.wait_for_status()

    assert (job.state, job.restarts) == ("failed", 2)
    assert all(
        part in job.error
        for part in ("'check'", "(3, 123)", "in fail_on_poison_record", "ZeroDivisionError", "3 times")
    )
    with pytest.raises(tg.TidegateError, match="--resume"):
        simulation.submit_job(build_sum_job())
    simulation.submit_job(build_sum_job(), resume=True)
    simulation.assert_exact_output()


def test_replayed_poison_record_produces_one_dead_letter(simulation):
    FaultInjector(simulation.cluster, [Fault("crash", "send AcknowledgeCheckpoint", nth) for nth in range(3, 40, 3)])
    simulation.submit_job(build_sum_job(function=fail_on_poison_record, on_error="dead_letters"))

    job = simulation.wait_for_status()

    dead_letters = "".join(path.read_text() for path in Path(job.dead_letter_folder).glob("*.jsonl"))
    assert job.restarts > 5
    assert (job.state, job.dead_letters, dead_letters.count("[3,123]")) == ("finished", 1, 1)


class FailingSource(PartitionedSource, tg.Reader):
    """Returns empty chunks for several checkpoints, then raises Outage on every read."""

    def open(self, split, position, context):
        self.read_count = 0
        return self

    def read(self, limit):
        self.read_count += 1
        if self.read_count > 10:
            raise tg.Outage("The record cannot be fetched.")
        return tg.Chunk([], waiting=True)

    def position(self):
        return 0


def test_checkpoints_without_progress_do_not_reset_restart_timeout(simulation):
    job = tg.Job("job", checkpoint_every="10ms", give_up_after="20s")
    job.read(FailingSource([[]])).write(StrictSink())
    simulation.submit_job(job)

    status = simulation.wait_for_status()

    assert status.last_checkpoint > status.restarts
    assert "No checkpoint has saved any progress for 20s" in status.error


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 4
    path.write_bytes(content)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [(flip_bit, "does not match its checksum"), (truncate_file, " bytes"), (Path.unlink, "is missing")],
)
def test_corrupt_snapshot_is_detected_and_previous_checkpoint_restores(simulation, corrupt_file, expected_message):
    simulation.run_for_checkpoints(build_sum_job())
    last = simulation.send_request(m.CancelJob("job")).job.last_checkpoint
    corrupt_file(file := next(simulation.checkpoint_directory.glob(f"state/*-{last}-0.mdb")))
    committed = simulation.database.visible.total()

    simulation.submit_job(build_sum_job())
    job = simulation.wait_for_status()

    assert job.state == "failed"
    assert all(part in job.error for part in (file.name, expected_message, "--from", "--resume --rewind", "--fresh"))
    simulation.submit_job(build_sum_job(), resume=True, rewind=True)
    assert simulation.wait_for_status().state == "finished"
    assert len(simulation.database.visible) == 40
    assert simulation.database.visible.total() <= 40 + committed + 10


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file])
def test_corrupt_log_is_detected_and_savepoint_or_fresh_start_recovers(simulation, corrupt_file):
    simulation.run_for_checkpoints(build_sum_job())
    savepoint = simulation.send_request(m.TriggerSavepoint("job", mode="stop")).text
    corrupt_file(max(simulation.checkpoint_directory.glob("log/*")))

    with pytest.raises(tg.TidegateError, match="does not match its checksum"):
        simulation.submit_job(build_sum_job())
    simulation.submit_job(build_sum_job(), savepoint=savepoint)
    simulation.assert_exact_output()

    corrupt_file(max(simulation.checkpoint_directory.glob("log/*")))
    simulation.database = StrictSink.database = Database()
    simulation.submit_job(build_sum_job(), fresh=True)
    simulation.assert_exact_output()


def test_corrupt_savepoint_is_rejected_without_side_effects(simulation):
    simulation.run_for_checkpoints(build_sum_job())
    savepoint = simulation.send_request(m.TriggerSavepoint("job", mode="stop")).text
    flip_bit(Path(savepoint, "state-0.mdb"))

    with pytest.raises(tg.TidegateError, match=r"state-0\.mdb does not match its checksum"):
        simulation.submit_job(build_sum_job(), savepoint=savepoint)
    simulation.submit_job(build_sum_job())
    simulation.assert_exact_output()


def test_savepoint_older_than_output_is_rejected_even_after_another_run(simulation):
    simulation.run_for_checkpoints(build_sum_job())
    savepoint = simulation.send_request(m.TriggerSavepoint("job")).text
    simulation.wait_for_status()
    simulation.submit_job(build_sum_job(records=[]))
    simulation.wait_for_status()

    with pytest.raises(tg.TidegateError, match="would write them again"):
        simulation.submit_job(build_sum_job(), savepoint=savepoint)
    simulation.submit_job(build_sum_job())
    simulation.wait_for_status()
    with pytest.raises(tg.TidegateError, match="a run that this savepoint is not from"):
        simulation.submit_job(build_sum_job(), savepoint=savepoint)
    assert simulation.submit_job(build_sum_job(), savepoint=savepoint, rewind=True).job


def test_dry_run_lists_kept_new_and_refused_state(simulation):
    simulation.run_for_checkpoints(build_sum_job())

    with pytest.raises(tg.TidegateError) as raised:
        simulation.submit_job(build_sum_job("totals"), resume=True, dry_run=True)
    dropped = simulation.submit_job(build_sum_job("totals"), resume=True, dry_run=True, drop_state=("sums",)).text

    assert str(raised.value).splitlines()[:3] == [
        "kept      read PartitionedSource",
        "refused   sums",
        "new       totals",
    ]
    assert "dropped   sums" in dropped
    simulation.assert_exact_output()


def test_changed_window_of_running_job_is_rejected_even_with_empty_state(simulation):
    for size in "50ms", "60ms":
        job = tg.Job("job", checkpoint_every="10ms")
        rows = job.read(PartitionedSource([RECORDS]), time=1, time_unit="ms", max_delay="0s", rate=0.01)
        rows.key_by(0).window(tg.Tumbling(size)).sum(1).name("sums").write(StrictSink())
        if size == "50ms":
            simulation.run_for_checkpoints(job)

    with pytest.raises(tg.TidegateError, match=r"(?s)saved: .*50ms.*now: .*60ms"):
        simulation.submit_job(job, resume=True, dry_run=True)


def test_invalid_savepoint_directory_is_rejected_before_job_stops(simulation, tmp_path):
    simulation.run_for_checkpoints(build_sum_job())
    (tmp_path / "file").touch()

    for directory in tmp_path, tmp_path / "file" / "below":
        with pytest.raises(tg.TidegateError, match=r"not empty|Not a directory|Cannot write"):
            simulation.send_request(m.TriggerSavepoint("job", str(directory), "stop"))

    simulation.assert_exact_output()


@pytest.mark.parametrize("role", ["worker", "job manager"])
@pytest.mark.parametrize(
    ("point", "nth"),
    [("send DrainSources", 2), ("receive NotifyCheckpointComplete", 1), ("send TransactionsCommitted", 2)],
)
def test_crash_during_drain_produces_no_late_records(simulation, role, point, nth):
    simulation.run_for_checkpoints(build_sum_job())
    injector = FaultInjector(
        simulation.cluster, [Fault("crash", point, simulation.scheduler.injection_point_counts[point] + nth, role)]
    )

    try:
        simulation.send_request(m.TriggerSavepoint("job", mode="drain"))
    except tg.TidegateError as error:
        assert "The job is restarting" in str(error)
    job = simulation.wait_for_status()

    assert injector.injected_faults
    assert (job.state, job.late_records) == ("finished", 0)
    assert sum(eval(row)[1] for row in simulation.database.visible.elements()) == sum(range(job.records_read))


def test_new_job_manager_reports_final_status_of_earlier_job(simulation):
    simulation.submit_job(build_sum_job(function=fail_on_poison_record))
    failed = simulation.wait_for_status()

    simulation.cluster.leader.exit_process(KILLED_STATUS)
    simulation.scheduler.run_events(1)

    loaded = simulation.wait_for_status()
    assert (loaded.state, loaded.error, loaded.started) == ("failed", failed.error, failed.started)


class StoreRandomBytes(tg.ProcessFunction):
    payload = tg.ValueState()

    def process_element(self, record, ctx):
        self.payload.update(os.urandom(1000))


def test_checkpoints_are_incremental_and_disk_usage_is_bounded(simulation):
    job = tg.Job("job", checkpoint_every="20ms", batch_size=20)
    keys = [*range(2000), *(n % 20 for n in range(4000)), *(n % 2000 for n in range(6000))]
    job.read(PartitionedSource([keys])).key_by(lambda key: key).process(StoreRandomBytes()).write(StrictSink())
    simulation.submit_job(job)
    state, disk_usage = 2000 * 1000, []

    def create_sampling_condition(record_count):
        def sample_disk_usage(job):
            disk_usage.append(sum(path.stat().st_size for path in simulation.checkpoint_directory.glob("state/*")))
            return job.records_read >= record_count

        return sample_disk_usage

    few_changes = simulation.wait_for_status(create_sampling_condition(5800)).checkpoints[-10:]
    simulation.wait_for_status(create_sampling_condition(len(keys)))

    assert min(checkpoint.size for checkpoint in few_changes) > state
    assert sorted(checkpoint.new_size for checkpoint in few_changes)[5] < state / 10
    assert max(disk_usage) < 6 * state
    assert len(list(simulation.checkpoint_directory.glob("log/*"))) == 1


def test_removing_sink_is_rejected_with_data_loss_warning(simulation):
    def build_copy_job(name):
        job = tg.Job("job", checkpoint_every="20ms", batch_size=1)
        job.read(PartitionedSource([RECORDS])).write(StrictSink(), name=name)
        return job

    simulation.run_for_checkpoints(build_copy_job("old"))
    simulation.send_request(m.CancelJob("job"))

    with pytest.raises(tg.TidegateError, match="sink 'old' may hold output that it has not published"):
        simulation.submit_job(build_copy_job("new"), resume=True)
