"""The worker: runs one subtask of each chain, for one attempt of one job, on one thread."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial

from tidegate.runtime.batch import Batch, WatermarkStatus
from tidegate.runtime.env import mask_secrets
from tidegate.runtime.errors import Outage, TidegateError, UserCodeError
from tidegate.runtime.job_graph import Barrier
from tidegate.runtime.wire import messages as m
from tidegate.runtime.wire.batch_codec import encode_batch
from tidegate.runtime.wire.code_bundle import ExecutablePlan
from tidegate.state.snapshots import SnapshotStore
from tidegate.state.storage import Storage
from tidegate.taskmanager.checkpointer import Checkpointer
from tidegate.taskmanager.metrics_collector import MetricsCollector, pop_samples
from tidegate.taskmanager.preflight import run_preflight_checks
from tidegate.taskmanager.record_writer import Element, OutputChannel
from tidegate.taskmanager.subtask import Subtask
from tidegate.taskmanager.subtask_builder import check_connectors, deploy_subtasks, format_attempt_id

_REPORT_INTERVAL_SECONDS = 0.1
_WRITE_POLL_SECONDS = 0.002
_MIN_ALIGNMENT_TIMEOUT_SECONDS = 2  # Above the usual processing time of the batches that are queued on channels.


def get_alignment_timeout(settings: m.JobConfig) -> float:
    """Return the seconds after which a barrier is overdue, and overtakes the input of keyed steps."""
    interval = settings.checkpoint_every or math.inf
    return min(max(interval, _MIN_ALIGNMENT_TIMEOUT_SECONDS), settings.checkpoint_timeout / 4)


class Worker:
    def __init__(
        self,
        registration: m.RegisterWorker,
        send: m.Send,
        clock: Callable[[], float],
        load_plan: Callable[[m.CodeBundle], ExecutablePlan],
        open_storage: Callable[[str], Storage],
        writer: Executor,
    ) -> None:
        self.deploy: m.DeployTasks | None = None
        self.subtasks: list[Subtask] = []
        self.exit_status: int | None = None
        self._send, self._clock, self._load_plan, self._open_storage, self._writer = (
            send,
            clock,
            load_plan,
            open_storage,
            writer,
        )
        self._send_to_job_manager = partial(send, m.JOB_MANAGER)
        self._output_channels: dict[m.ChannelId, OutputChannel] = {}
        self._running = self._failed = self._exhausted = False
        self._next_report_time, self._metrics_collector = 0.0, MetricsCollector()
        self._registration = registration
        self._send_to_job_manager(registration)

    def handle_message(self, peer: str, message: m.Message) -> None:
        if isinstance(message, m.ConnectionLost | m.KillWorker) and peer == m.JOB_MANAGER:
            self.exit_status = m.DISCONNECTED_EXIT_STATUS
        elif not self._failed:
            with self._report_failures():
                self._dispatch_message(peer, message)

    def run_due_work(self) -> float:
        if not self._running or self._failed:
            return math.inf
        with self._report_failures():
            # Run downstream subtasks first, so that in-flight batches drain before sources read more.
            wakeup_time = min([subtask.run_due_work() for subtask in reversed(self.subtasks)])
            self._checkpointer.poll_writes()
            now = self._clock()
            exhausted = all(subtask.source.exhausted for subtask in self.subtasks if subtask.source)
            if now >= self._next_report_time or exhausted != self._exhausted:
                self._exhausted = exhausted
                self._send_metrics_report()
                # A report iterates over every split. Extend the interval to limit reporting to 5% of the time.
                self._next_report_time = now + max(_REPORT_INTERVAL_SECONDS, 20 * (self._clock() - now))
            return min(
                wakeup_time, now + _WRITE_POLL_SECONDS if self._checkpointer.is_writing else self._next_report_time
            )
        return math.inf

    def _dispatch_message(self, peer: str, message: m.Message) -> None:
        if isinstance(message, m.DeployTasks):
            self._deploy_tasks(message)
        if not self.deploy:
            return
        sources = [subtask for subtask in self.subtasks if subtask.source]
        match message:
            case m.ChannelData(channel) | m.AddCredit(channel) if channel.attempt != format_attempt_id(self.deploy):
                pass  # Sent by a worker of an earlier attempt, to a previous owner of this address.
            case m.ChannelData(channel, sequence, barrier, status, parts):
                self._enqueue_element(channel, sequence, barrier or (WatermarkStatus(*status) if status else parts))
            case m.AddCredit(channel):
                self._output_channels[channel].add_credit(message)
            case m.StartProcessing():
                self._running = True
            case m.TriggerCheckpoint(barrier):
                for subtask in self.subtasks:
                    subtask.expect_barrier(barrier, self._clock() + get_alignment_timeout(self.deploy.job.settings))
            case m.NotifyCheckpointAborted(checkpoint):
                for subtask in self.subtasks:
                    subtask.abort_checkpoint(checkpoint)
            case m.NotifyCheckpointComplete(checkpoint):
                if self._exhausted:  # This may be the last checkpoint, so report the final metrics.
                    self._send_metrics_report()
                self._checkpointer.complete_checkpoint(checkpoint)
            case m.AlignWatermarks() | m.DrainSources():
                for source in filter(None, (subtask.source for subtask in sources)):
                    if isinstance(message, m.AlignWatermarks):
                        source.alignment_watermark = message.min_watermarks.get(source.context.step)
                    else:
                        source.drain_input()
            case m.CloseTasks(finished):
                for chained in (chained for subtask in self.subtasks for chained in subtask.operators):
                    chained.call_operator(partial(chained.operator.close, finished))
                self._running, self.exit_status = False, m.CLOSED_EXIT_STATUS
            case m.ConnectionLost() if peer in self.deploy.peers:
                endpoints = f"worker {self.deploy.subtask} and worker {self.deploy.peers.index(peer)}"
                self._send_to_job_manager(m.TaskFailed("link", f"The connection between {endpoints} was lost."))

    def _deploy_tasks(self, deploy: m.DeployTasks) -> None:
        self.deploy = deploy
        executable_plan, storage = self._load_plan(deploy.job.code), self._open_storage(deploy.storage)
        if not deploy.job.embedded:
            run_preflight_checks(deploy, self._registration, storage)
        if deploy.checked_connectors is not None:
            check_connectors(deploy, executable_plan, self._clock)
            self._send_to_job_manager(m.TasksReady())
            return
        snapshot_store = SnapshotStore(storage, deploy.subtask, deploy.job.settings.parallelism, deploy.restore)
        checkpointer = self._checkpointer = Checkpointer(
            deploy, snapshot_store, self._writer, self._send_to_job_manager
        )
        self.subtasks = deploy_subtasks(
            deploy,
            executable_plan,
            snapshot_store,
            self._clock,
            self._transmit_element,
            self._grant_credit,
            checkpointer.add_subtask_snapshot,
        )
        self._output_channels = {
            s.channel: s for subtask in self.subtasks for writer in subtask.writers for s in writer.channels
        }
        self._send_to_job_manager(m.TasksReady())

    def _enqueue_element(self, channel: m.ChannelId, sequence: int, element: Element | list[bytes]) -> None:
        gate = self.subtasks[channel.chain].gate
        assert gate
        gate.enqueue_element(channel, sequence, element)

    def _transmit_element(self, channel: m.ChannelId, sequence: int, element: Element) -> None:
        assert self.deploy
        if channel.receiver == self.deploy.subtask:
            self._enqueue_element(channel, sequence, element)
            return
        barrier = element if isinstance(element, Barrier) else None
        status = element if isinstance(element, WatermarkStatus) else None
        parts = encode_batch(element) if isinstance(element, Batch) else []
        self._send(self.deploy.peers[channel.receiver], m.ChannelData(channel, sequence, barrier, status, parts))

    def _grant_credit(self, credit: m.AddCredit) -> None:
        assert self.deploy
        if credit.channel.sender == self.deploy.subtask:
            self._output_channels[credit.channel].add_credit(credit)
        else:
            self._send(self.deploy.peers[credit.channel.sender], credit)

    def _send_metrics_report(self) -> None:
        sources = filter(None, (subtask.source for subtask in self.subtasks))
        backlogs = {
            source.context.step: backlog for source in sources if (backlog := source.backlog_watermark) is not None
        }
        self._send_to_job_manager(
            m.MetricsReport(
                self._metrics_collector.collect_metrics(self.subtasks, self._clock()),
                self._exhausted,
                backlogs,
                sum(subtask.progress_count for subtask in self.subtasks),
                pop_samples(self.subtasks),
            )
        )
        _flush_output()

    @contextmanager
    def _report_failures(self) -> Iterator[None]:
        try:
            yield
            return
        except UserCodeError as error:
            failure = m.TaskFailed("user", str(error))
        except TidegateError as error:
            failure = m.TaskFailed("fatal", str(error))
        except (Outage, OSError) as error:
            failure = m.TaskFailed("outage", str(error))
        except MemoryError as error:
            failure = m.TaskFailed("crash", str(error) or "A worker ran out of memory.")
        except Exception:
            failure = m.TaskFailed("user", traceback.format_exc().rstrip())
        self._failed, failure.message = True, mask_secrets(failure.message).encode(errors="replace").decode()
        _flush_output()
        self._send_to_job_manager(failure)


def _flush_output() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
