"""Creates Kafka clients, and classifies their errors as transient or permanent."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import ClusterMetadata

from tidegate.connectors.kafka.settings import KafkaSettings
from tidegate.runtime.errors import DataError, Outage

REQUEST_TIMEOUT_SECONDS = 10.0
# An unreachable cluster restarts the job after this long. Until then, the client retries.
OUTAGE_TIMEOUT_SECONDS = 30.0

_REJECTION_HINT = (
    "Change the topic's setting and resume the job. To skip the message instead, resume with "
    'Job(on_error="dead_letters") and with the DESCRIBE_CONFIGS ACL on the topic.'
)
_SIZE_HINT = (
    "A batch exceeds the topic's {}. If each message is smaller, resume with a lower batch.size in the settings. "
    f"Otherwise: {_REJECTION_HINT}"
)
_PERMANENT_ERROR_HINTS = {
    KafkaError._INVALID_ARG: "Correct the settings, which use librdkafka's property names.",
    KafkaError.UNKNOWN_TOPIC_OR_PART: "Check the topic's name, or create the topic.",
    KafkaError._UNKNOWN_TOPIC: "Check the topic's name, or create the topic.",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "Grant access to the topic.",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "Grant access to the consumer group, or name one that is allowed.",
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "Grant access to transactional ids that start with the prefix.",
    KafkaError.INVALID_TRANSACTION_TIMEOUT: "Lower transaction.timeout.ms in the settings.",
    KafkaError.MSG_SIZE_TOO_LARGE: _SIZE_HINT.format("max.message.bytes"),
    KafkaError.RECORD_LIST_TOO_LARGE: _SIZE_HINT.format("segment.bytes"),
    KafkaError.INVALID_RECORD: f"A topic with cleanup.policy=compact needs a key in every message. {_REJECTION_HINT}",
    KafkaError.INVALID_TIMESTAMP: (
        "A timestamp is outside the topic's message.timestamp.before.max.ms or message.timestamp.after.max.ms. "
        f"{_REJECTION_HINT}"
    ),
    KafkaError._UNSUPPORTED_FEATURE: "Upgrade the brokers.",
    KafkaError._BAD_MSG: "The topic contains corrupt data.",
    KafkaError._BAD_COMPRESSION: "The topic contains corrupt data.",
}

# The clients with a call that never returned, by id. Closing or deallocating one would free memory that the call uses.
_blocked_clients: dict[int, Any] = {}


def is_outage(error: KafkaError) -> bool:
    return error.code() not in _PERMANENT_ERROR_HINTS


def has_controller(metadata: ClusterMetadata) -> bool:
    """Return whether the cluster can answer requests for topic ids and settings. librdkafka's mock cannot."""
    return metadata.controller_id in metadata.brokers


class ClientFactory:
    """Creates clients for one `operation`, such as "read bids", which error messages include."""

    def __init__(self, settings: KafkaSettings, operation: str) -> None:
        self.settings = settings.resolve_values()
        self._operation = operation
        self._cause = ""

    def create_client[C](
        self, client_class: Callable[[dict[str, Any]], C], defaults: dict[str, Any], **overrides: Any
    ) -> C:
        """Return a client. Precedence is `overrides` (with "_" for "."), then the user's settings, then `defaults`."""
        base_settings = {"client.id": "tidegate", "log_level": 2, "error_cb": self._record_connection_error}
        with self.translate_errors():
            return client_class(
                base_settings
                | defaults
                | self.settings
                | {name.replace("_", "."): overrides[name] for name in overrides}
            )

    def _record_connection_error(self, error: KafkaError) -> None:
        """Record the root cause, such as a wrong password. It arrives on poll, and the request reports a timeout."""
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._cause = f" The last connection error was: {error.str()}"

    def translate_error(self, error: KafkaError) -> Exception:
        message = f"Cannot {self._operation} in Kafka at {self.settings['bootstrap.servers']}: {error.str()}."
        if is_outage(error):
            return Outage(message + self._cause)
        return DataError(f"{message} {_PERMANENT_ERROR_HINTS[error.code()]}")

    @contextmanager
    def translate_errors(self, client: Any = None) -> Iterator[None]:
        """Convert `KafkaException` to `DataError` or `Outage`. `client` is polled for the root cause."""
        try:
            yield
        except KafkaException as error:
            if client is not None and id(client) not in _blocked_clients:
                with self.translate_errors():
                    client.poll(0)
            raise self.translate_error(error.args[0]) from None
        except SystemError as error:  # The binding's form of a fatal error that is followed by a delivery callback.
            cause: BaseException | None = error
            while isinstance(cause, SystemError):
                cause = cause.__cause__
            if not isinstance(cause, KafkaException):
                raise
            raise self.translate_error(cause.args[0]) from None


def call_with_timeout[T](client: Any, method: Callable[..., T], *arguments: Any) -> T:
    """Call a blocking `method` of `client`, whose last parameter is a timeout, and enforce that timeout.

    librdkafka ignores it in some states, as `send_offsets_to_transaction` does while the coordinator is down.
    """
    future = Future[T]()

    def call_method() -> None:
        try:
            future.set_result(method(*arguments, OUTAGE_TIMEOUT_SECONDS))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_method, name="kafka call", daemon=True).start()
    if not wait([future], OUTAGE_TIMEOUT_SECONDS * 1.1).done:
        _blocked_clients[id(client)] = client
        reason = f"{method.__name__} got no response in {OUTAGE_TIMEOUT_SECONDS:g} s"
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, reason))
    return future.result()


def close_client(client: Any, close: Callable[[], object] | None = None) -> None:
    """Call `close`, or `client.close`. Wait at most 2 seconds, because it blocks while the cluster is unreachable."""

    def close_quietly() -> None:
        with suppress(KafkaException, SystemError):  # A fatal error is raised again by every later call.
            (close or client.close)()

    if id(client) not in _blocked_clients:
        close_thread = threading.Thread(target=close_quietly, name="kafka close", daemon=True)
        close_thread.start()
        close_thread.join(2)
