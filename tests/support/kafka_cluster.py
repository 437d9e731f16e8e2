"""A real Kafka cluster for tests, with a second listener that requires a login, enforces ACLs, and has a proxy."""

from uuid import uuid4

from confluent_kafka import Producer
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
)
from local_kafka import LocalKafka, find_free_port

from support.cluster import wait_until
from support.kafka import read_topic
from support.tcp_proxy import TcpProxy
from tidegate.connectors.kafka import producer as producer_module

USERS = ("reader", "writer", "admin")  # Only "admin" needs no ACL. Each password equals the user's name.


def get_login_settings(user):
    protocol = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
    return protocol | {"sasl.username": user, "sasl.password": user}


def patch_producer_method(monkeypatch, step, action):
    """Run `action` once, after the next call of the producer method named `step`."""
    base, pending = producer_module.Producer, [action]

    def call_with_action(self, *arguments, **options):
        result = getattr(base, step)(self, *arguments, **options)
        if pending:
            pending.pop()()
        return result

    monkeypatch.setattr(producer_module, "Producer", type("Interrupted", (base,), {step: call_with_action}))


class RealKafka(LocalKafka):
    def __init__(self, broker_count=1):
        super().__init__(broker_count)
        passwords = " ".join(f'user_{user}="{user}"' for user in USERS)
        for broker in self.brokers:
            broker.login_proxy = TcpProxy(login_port := find_free_port())
            broker.properties["listeners"] += f",SASL_PLAINTEXT://127.0.0.1:{login_port}"
            broker.properties |= {
                "advertised.listeners": (
                    f"PLAINTEXT://{broker.address},SASL_PLAINTEXT://127.0.0.1:{broker.login_proxy.port}"
                ),
                "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
                "super.users": "User:ANONYMOUS;User:admin",
                "sasl.enabled.mechanisms": "PLAIN",
                "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
                    f"org.apache.kafka.common.security.plain.PlainLoginModule required {passwords};"
                ),
                "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
            }
        self.login_servers = ",".join(f"127.0.0.1:{broker.login_proxy.port}" for broker in self.brokers)

    def __exit__(self, *error):
        super().__exit__(*error)
        for broker in self.brokers:
            broker.login_proxy.close()

    def grant_access(self, user, resource_type, name_prefix, *operations):
        pattern = (ResourceType[resource_type], name_prefix, ResourcePatternType.PREFIXED)
        acls = [
            AclBinding(*pattern, f"User:{user}", "*", AclOperation[name], AclPermissionType.ALLOW)
            for name in operations
        ]
        for future in self.admin.create_acls(acls).values():
            future.result()
        self._wait_for_metadata()

    def set_topic_config(self, topic, name, value):
        entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        [future] = self.admin.incremental_alter_configs(
            [ConfigResource("topic", topic, incremental_configs=[entry])]
        ).values()
        future.result()
        self._wait_for_metadata()

    def send_messages(self, topic, values, **options):
        with Producer({"bootstrap.servers": self.servers, "enable.idempotence": True, "log_level": 0}) as producer:
            errors = []
            for value in values:
                producer.produce(topic, value, on_delivery=lambda error, _: errors.append(error), **options)
            assert producer.flush(120) == 0 and not any(errors), errors

    def wait_for_messages(self, topic, count):
        """Return the committed messages once there are `count` or more. They become visible shortly after a commit."""

        def read_if_complete():
            messages = read_topic(self.servers, topic)
            return messages if len(messages) >= count else None

        return wait_until(read_if_complete, f"{count} messages in {topic}")

    def wait_for_values(self, topic, count):
        return sorted(message.value() for message in self.wait_for_messages(topic, count))

    def _wait_for_metadata(self):
        """Brokers apply metadata changes in order, so all earlier ones are in effect once a new topic is."""
        self.create_topic(f"barrier-{uuid4().hex}")
