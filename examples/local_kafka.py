"""Runs Apache Kafka on loopback, for the Kafka example, tests and benchmark. Requires Java and Maven."""

import base64
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

KAFKA_VERSION = "4.4.0"
KAFKA_ARTIFACTS = [f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.apache.logging.log4j:log4j-slf4j-impl:2.25.5"]
JAR_DIRECTORY = Path(__file__).parents[1] / "build" / "jars"
LIGHT_JVM_OPTIONS = ("-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
TIMEOUT_SECONDS = 180


def resolve_jars(name, artifacts):
    """Return a directory with the "group:artifact:version" `artifacts` and their dependencies, cached as `name`."""
    directory = JAR_DIRECTORY / name
    if directory.exists():
        return directory
    if not (shutil.which("java") and shutil.which("mvn")):
        raise SystemExit("Kafka needs `java` (17 or later) and `mvn` on the PATH. Install a JDK and Maven.")
    template = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
    dependencies = "".join(f"<dependency>{template.format(*item.split(':'))}</dependency>" for item in artifacts)
    JAR_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=JAR_DIRECTORY) as project:
        Path(project, "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion>{template.format('tidegate', 'jars', 1)}"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        options = ["--batch-mode", "--quiet", "--ignore-transitive-repositories"]
        subprocess.run(["mvn", *options, "dependency:copy-dependencies"], cwd=project, check=True)
        Path(project, "target", "dependency").rename(directory)
    return directory


def find_free_port():
    """Return a port below the ephemeral range, so that no client socket takes it while its broker restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Broker:
    """One JVM that is both a broker and a KRaft controller."""

    def __init__(self, node_id, directory, java_command):
        self.node_id, self.directory, self._java_command = node_id, directory, java_command
        self.address, self.controller_address = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
        self.process = None
        self.properties = {
            "node.id": node_id,
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{self.controller_address}",
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
            "log.dirs": directory / "data",
        }

    def format_storage(self, cluster_id):
        self.directory.mkdir()
        lines = [f"{name}={value}\n" for name, value in self.properties.items()]
        (self.directory / "server.properties").write_text("".join(lines))
        self._start_class("kafka.tools.StorageTool", "format", "--cluster-id", cluster_id, "-c", "server.properties")

    def start(self):
        self._start_class("kafka.Kafka", "server.properties")

    def kill_process(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def read_log(self):
        return (self.directory / "server.log").read_text()

    def _start_class(self, *arguments):
        with (self.directory / "server.log").open("a") as log:
            command = [*self._java_command, *arguments]
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)


class LocalKafka:
    """A cluster in a temporary directory, as a context manager. Clients connect to `servers`."""

    def __init__(self, broker_count=1, jvm_options=LIGHT_JVM_OPTIONS):
        java_command = ["java", *jvm_options, "-cp", resolve_jars(f"kafka-{KAFKA_VERSION}", KAFKA_ARTIFACTS) / "*"]
        self._directory = Path(tempfile.mkdtemp(prefix="tidegate-kafka-"))
        self.brokers = [Broker(n, self._directory / str(n), java_command) for n in range(broker_count)]
        self.servers = ",".join(broker.address for broker in self.brokers)
        for broker in self.brokers:
            broker.properties |= {
                "controller.quorum.voters": ",".join(f"{b.node_id}@{b.controller_address}" for b in self.brokers),
                "auto.create.topics.enable": "false",
                "default.replication.factor": broker_count,
                "min.insync.replicas": broker_count // 2 + 1,
                "offsets.topic.num.partitions": broker_count,
                "offsets.topic.replication.factor": broker_count,
                "transaction.state.log.num.partitions": broker_count,
                "transaction.state.log.replication.factor": broker_count,
                "transaction.state.log.min.isr": broker_count // 2 + 1,
                "log.cleaner.dedupe.buffer.size": 4 << 20,
            }

    def __enter__(self):
        try:
            cluster_id = base64.urlsafe_b64encode(b"\1" + os.urandom(15)).decode().rstrip("=")
            for broker in self.brokers:
                broker.format_storage(cluster_id)
            for broker in self.brokers:
                if broker.process.wait():
                    raise RuntimeError(f"Kafka could not format its storage:\n{broker.read_log()}")
                broker.start()
            self.admin = AdminClient({"bootstrap.servers": self.servers, "log_level": 0})
            self.wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.admin = None
        for broker in self.brokers:
            broker.kill_process()
        shutil.rmtree(self._directory)

    def create_topic(self, topic, partition_count=1, config=None, **options):
        """Create `topic` with the topic settings in `config`, and wait until every broker serves it."""
        self.admin.create_topics([NewTopic(topic, partition_count, config=config or {}, **options)])[topic].result()
        self.wait_until_healthy(topic)

    def wait_until_healthy(self, topic=None):
        """Wait until each broker reports all brokers, and all replicas of `topic`, or of every topic, as in sync."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for broker in self.brokers:
            admin = AdminClient({"bootstrap.servers": broker.address, "log_level": 0, "reconnect.backoff.max.ms": 200})
            while not self._is_healthy(admin, topic):
                if broker.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Kafka broker {broker.node_id} is not healthy:\n{broker.read_log()}")
                time.sleep(0.05)

    def _is_healthy(self, admin, topic):
        try:
            metadata = admin.list_topics(topic, timeout=2)
        except KafkaException:
            return False
        return len(metadata.brokers) == len(self.brokers) and all(
            not item.error and all(len(p.isrs) == len(p.replicas) and p.leader >= 0 for p in item.partitions.values())
            for item in metadata.topics.values()
        )
