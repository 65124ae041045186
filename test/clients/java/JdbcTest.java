import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.Duration;
import java.time.OffsetDateTime;
import java.util.UUID;
import org.junit.After;
import org.junit.Before;
import org.junit.Test;
import org.junit.function.ThrowingRunnable;

/** Each primitive through the PostgreSQL JDBC driver, and the traps that docs/orms.md names. */
public class JdbcTest {
  private final String name = UUID.randomUUID().toString();
  private Connection db;

  /** The driver does not read the PG* variables itself. */
  @Before
  public void connect() throws SQLException {
    String url = String.format("jdbc:postgresql://%s:%s/%s?prepareThreshold=0",
        System.getenv("PGHOST"), System.getenv("PGPORT"), System.getenv("PGDATABASE"));
    db = DriverManager.getConnection(url, System.getenv("PGUSER"), "");
  }

  @After
  public void disconnect() throws SQLException {
    db.close();
  }

  /** Returns the first row, which stays open until the connection closes. */
  private ResultSet row(String sql, Object... values) throws SQLException {
    PreparedStatement statement = db.prepareStatement(sql);
    for (int i = 0; i < values.length; i++) {
      statement.setObject(i + 1, values[i]);
    }
    ResultSet rows = statement.executeQuery();
    assertTrue(rows.next());
    return rows;
  }

  private static void assertSqlState(String expected, ThrowingRunnable call) {
    assertEquals(expected, assertThrows(SQLException.class, call).getSQLState());
  }

  String openSlot(String identity, Duration lease) throws SQLException {
    String sql = "SELECT ticket FROM morphreg.pool_open(?, lease => ?::interval)";
    try (PreparedStatement open = db.prepareStatement(sql)) {
      open.setString(1, identity);
      open.setString(2, lease.toString());
      try (ResultSet session = open.executeQuery()) {
        session.next();
        return session.getString("ticket"); // null if the pool is full
      }
    }
  }

  @Test
  public void slotIsRenewedClosedAndThenRefused() throws SQLException {
    row("SELECT morphreg.pool_define(?, ?)", name, 1);
    String ticket = openSlot(name, Duration.ofMinutes(1));
    assertNull(openSlot(name, Duration.ofMinutes(1)));
    assertTrue(row("SELECT morphreg.renew(?, ?::interval)", ticket, "2 minutes").getBoolean(1));
    assertTrue(row("SELECT morphreg.pool_close(?)", ticket).getBoolean(1));
    assertSqlState("MR001", () -> row("SELECT morphreg.guard(?)", ticket));
  }

  @Test
  public void passTakesAnArray() throws SQLException {
    row("SELECT morphreg.pool_define(?, ?)", name, 2L);
    row("SELECT * FROM morphreg.pool_admit(?, ?, ?)", name, "kept", name);
    row("SELECT * FROM morphreg.pool_admit(?, ?, ?)", name, "dropped", name);
    String[] inFlight = {"kept"};
    assertEquals(1, row("SELECT morphreg.pool_begin_pass(?, ?)", name, inFlight).getLong(1));
  }

  @Test
  public void answerReplays() throws SQLException {
    String begin = "SELECT * FROM morphreg.idem_begin(?, fingerprint => ?, retry => ?)";
    db.setAutoCommit(false);
    String ticket = row(begin, name, null, true).getString("ticket");
    row("SELECT morphreg.idem_complete(?, ?::jsonb)", ticket, "{\"order\": 42}");
    db.commit();
    assertEquals("{\"order\": 42}", row(begin, name, null, true).getString("reply"));
  }

  @Test
  public void chainRecordsLinkAndVerify() throws SQLException {
    String append = "SELECT * FROM morphreg.chain_append(?, ?, ?)";
    ResultSet first = row(append, "event", name, "one");
    ResultSet second = row(append, "event", name, "two");
    assertEquals(first.getString("hash"), second.getString("prev_hash"));
    assertFalse(second.getObject("created_at", OffsetDateTime.class)
        .isBefore(first.getObject("created_at", OffsetDateTime.class)));
    assertTrue(row("SELECT valid FROM morphreg.chain_verify(?, ?, ?, ?, ?)",
        "event", name, null, 2L, second.getString("hash")).getBoolean(1));
  }

  @Test
  public void twoHoldersShareAnInstance() throws SQLException {
    String acquire = "SELECT * FROM morphreg.instance_acquire(?, ?, lease => ?::interval)";
    ResultSet first = row(acquire, "doc", name, "1 minute");
    assertTrue(row("SELECT morphreg.instance_settle(?, ?)", first.getString("ticket"), true)
        .getBoolean(1));
    ResultSet second = row(acquire, "doc", name, "1 minute");
    assertEquals(first.getLong("id"), second.getLong("id"));
    String release = "SELECT morphreg.instance_release(?)";
    assertEquals("retained", row(release, first.getString("ticket")).getString(1));
    assertEquals("destroyed", row(release, second.getString("ticket")).getString(1));
  }

  @Test
  public void ringTakesAnyKindOfId() throws SQLException {
    for (Object id : new Object[] {UUID.randomUUID(), 7, 8L, "nine"}) {
      row("SELECT morphreg.ring_admit(?, ?, ?)", "crm", name, id);
      assertEquals(id.toString(),
          row("SELECT id FROM morphreg.ring_snapshot(?, ?)", "crm", name).getString(1));
    }
  }

  @Test
  public void stringNeedsCastToJsonbOrInterval() {
    assertSqlState("42883", () -> row("SELECT morphreg.idem_complete(?, ?)", name, "{}"));
    assertSqlState("42883", () -> row("SELECT morphreg.renew(?, ?)", name, "1 minute"));
  }

  @Test
  public void executeUpdateThrowsAfterTheCallTookEffect() throws SQLException {
    try (PreparedStatement append =
        db.prepareStatement("SELECT morphreg.chain_append('event', ?, 'x')")) {
      append.setString(1, name);
      assertSqlState("0100E", append::executeUpdate);
    }
    assertEquals(1, row("SELECT seq FROM morphreg.chain_head('event', ?)", name).getLong(1));
  }

  @Test
  public void getLongReadsNullAsZero() throws SQLException {
    row("SELECT morphreg.pool_define(?, ?, unlimited => ?)", name, 0, true);
    ResultSet capacity = row("SELECT admits FROM morphreg.pool_capacity(?)", name);
    assertEquals(0, capacity.getLong("admits"));
    assertNull(capacity.getObject("admits", Long.class));
  }

  @Test
  public void readOnlyTransactionRefusesDurableKeys() throws SQLException {
    db.setAutoCommit(false);
    db.setReadOnly(true);
    String begin = "SELECT outcome FROM morphreg.idem_begin(?, durable => ?)";
    assertEquals("new", row(begin, name + "-memory", false).getString(1));
    assertSqlState("25006", () -> row(begin, name, true));
  }
}
