import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.configuration.GlobalConfiguration;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.functions.ScalarFunction;

/** Runs each argument, a file with one SQL statement, to completion. */
public class PeerFlinkSql {
    /** For Nexmark's q14. */
    public static class CountChar extends ScalarFunction {
        public long eval(String text, String character) {
            return text == null ? 0 : text.chars().filter(code -> code == character.charAt(0)).count();
        }
    }

    public static void main(String[] paths) throws Exception {
        var settings = EnvironmentSettings.newInstance().withConfiguration(GlobalConfiguration.loadConfiguration());
        var environment = TableEnvironment.create(settings.inStreamingMode().build());
        environment.createTemporarySystemFunction("count_char", CountChar.class);
        for (var path : paths) {
            environment.executeSql(Files.readString(Path.of(path))).await();
        }
        System.exit(0);
    }
}
