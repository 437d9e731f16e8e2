import org.apache.flink.configuration.GlobalConfiguration;
import org.apache.flink.table.api.TableEnvironment;

/** Runs each argument as a Flink SQL statement, and waits for it to finish. */
public final class PeerFlinkStatements {
    public static void main(String[] statements) throws Exception {
        TableEnvironment environment = TableEnvironment.create(GlobalConfiguration.loadConfiguration());
        for (String statement : statements) environment.executeSql(statement).await();
        System.exit(0);
    }
}
