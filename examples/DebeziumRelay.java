import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** Sends the events of Debezium's embedded engine to Kafka. The arguments are the brokers and a properties file. */
public class DebeziumRelay {
    public static void main(String[] arguments) throws Exception {
        var properties = new Properties();
        properties.load(Files.newBufferedReader(Path.of(arguments[1])));
        var settings = Map.<String, Object>of("bootstrap.servers", arguments[0]);
        var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        DebeziumEngine.create(Json.class)
                .using(properties)
                .using((isSuccess, message, error) -> {
                    System.err.println(message);
                    Runtime.getRuntime().halt(isSuccess ? 0 : 1);
                })
                .notifying((events, committer) -> {
                    var acknowledgements = events.stream()
                            .map(event -> new ProducerRecord<>(event.destination(), event.key(), event.value()))
                            .map(producer::send)
                            .toList();
                    for (int index = 0; index < events.size(); index++) {
                        try {
                            acknowledgements.get(index).get();
                        } catch (ExecutionException error) {
                            throw new IllegalStateException(error);
                        }
                        committer.markProcessed(events.get(index));
                    }
                    committer.markBatchFinished();
                })
                .build()
                .run();
    }
}
