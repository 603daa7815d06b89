"""A temporary PostgreSQL server and Spark session, for the tests and the benchmark."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

OWNER = "nobody" if os.geteuid() == 0 else None  # the servers refuse to run as root


def _find_binary_directory():
    """Return the directory of the PostgreSQL binaries that install.sh selected."""
    script = Path(__file__).with_name("install.sh")
    return Path(subprocess.check_output([script, "--where"], text=True).strip())


@contextmanager
def start_pgbouncer(server):
    """Yield the URL of a pooler in session mode, on a socket beside the server's."""
    directory = Path(server.query["host"])
    (directory / "users").write_text(f'"{server.username}" "{server.password}"\n')
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={directory}\n[pgbouncer]\nlisten_port = 6432\n"
        f"unix_socket_dir = {directory}\nauth_type = scram-sha-256\nauth_file = {directory}/users\n"
    )
    program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
    with subprocess.Popen(
        [program, "--quiet", "pgbouncer.ini"], cwd=directory, user=OWNER
    ) as pooler:
        try:
            while not (directory / ".s.PGSQL.6432").exists():
                assert pooler.poll() is None
                time.sleep(0.02)
            yield server.set(port=6432)
        finally:
            pooler.kill()


@contextmanager
def start_postgresql(*settings):
    """Yield the URL of a server that listens only on a socket in a private directory."""
    binary_directory, password, owner = _find_binary_directory(), secrets.token_hex(12), OWNER
    with tempfile.TemporaryDirectory(prefix="sqlsim-pg-") as directory:
        if owner:
            shutil.chown(directory, owner)

        def run_program(program, *arguments):
            command = [binary_directory / program, "--pgdata=data", *arguments]
            subprocess.run(
                command, cwd=directory, user=owner, check=True, stdout=subprocess.DEVNULL
            )

        Path(directory, "password").write_text(password)
        Path(directory, "password").chmod(0o644)
        login = ("--username=sqlsim", "--pwfile=password", "--auth=scram-sha-256")
        # A collation that does not sort by code point, as most servers have.
        locale = ("--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en")
        run_program("initdb", "--no-sync", *login, *locale)
        lines = ["listen_addresses = ''", f"unix_socket_directories = '{directory}'", *settings]
        with Path(directory, "data", "postgresql.conf").open("a") as file:
            print(*lines, sep="\n", file=file)
        run_program("pg_ctl", "start", "--wait", "--log=log")
        try:
            yield sa.URL.create(
                "postgresql", "sqlsim", password, database="postgres", query={"host": directory}
            )
        finally:
            run_program("pg_ctl", "stop", "--wait", "--mode=immediate")


@contextmanager
def start_spark(master, settings):
    """Yield a session on the loopback interface, and stop its JVM afterwards."""
    import pyspark
    from pyspark.sql import SparkSession

    os.environ.update(
        SPARK_HOME=str(Path(pyspark.__file__).parent),
        SPARK_SCALA_VERSION="2.13",
        SPARK_LOCAL_IP="127.0.0.1",
        PYSPARK_PYTHON=sys.executable,
    )
    with tempfile.TemporaryDirectory(prefix="sqlsim-spark-") as directory:
        ui_settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
        options = {"spark.sql.warehouse.dir": directory, "spark.log.level": "ERROR", **ui_settings}
        spark = SparkSession.builder.master(master).config(map=options | settings).getOrCreate()
        gateway = pyspark.SparkContext._gateway
        try:
            yield spark
        finally:
            spark.stop()
            gateway.shutdown()
            gateway.proc.stdin.close()  # which tells the JVM to exit
            gateway.proc.wait()
            pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None
