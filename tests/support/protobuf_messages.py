"""Protobuf classes for tests, built from descriptors so that no `protoc` is needed."""

from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    message_factory,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)

MONEY_FILE = """name: "money.proto" package: "shop" syntax: "proto3"
message_type { name: "Money" field { name: "cents" number: 1 type: TYPE_SINT64 } }"""
ORDER_FILE = """name: "order.proto" package: "shop" syntax: "proto3"
dependency: ["money.proto", "google/protobuf/timestamp.proto", "google/protobuf/duration.proto"]
dependency: "google/protobuf/wrappers.proto"
enum_type { name: "State" value { name: "NEW" number: 0 } value { name: "PAID" number: 1 } }
message_type { name: "Ping" field { name: "n" number: 1 type: TYPE_INT32 } }
message_type {
  name: "Order"
  field { name: "id" number: 1 type: TYPE_UINT64 }
  field { name: "total" number: 2 type_name: ".shop.Money" }
  field { name: "at" number: 3 type_name: ".google.protobuf.Timestamp" }
  field { name: "wait" number: 4 type_name: ".google.protobuf.Duration" }
  field { name: "state" number: 5 type_name: ".shop.State" }
  field { name: "tags" number: 6 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "fees" number: 7 type_name: ".shop.Order.FeesEntry" label: LABEL_REPEATED }
  field { name: "rank" number: 8 type_name: ".google.protobuf.Int32Value" }
  field { name: "parent" number: 9 type_name: ".shop.Order" }
  field { name: "card" number: 10 type: TYPE_STRING oneof_index: 0 }
  field { name: "token" number: 11 type: TYPE_BYTES oneof_index: 0 }
  oneof_decl { name: "payment" }
  nested_type {
    name: "FeesEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: ".shop.Money" }
  }
}"""


def build_message_classes():
    pool = descriptor_pool.DescriptorPool()
    for module in (timestamp_pb2, duration_pb2, wrappers_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    for text in (MONEY_FILE, ORDER_FILE):
        pool.AddSerializedFile(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()).SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"shop.{name}")) for name in ("Ping", "Order")]


Ping, Order = build_message_classes()
