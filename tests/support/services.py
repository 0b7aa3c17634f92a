"""A real two-node Slurm and a real S3 server, on loopback ports of their own."""

import contextlib
import json
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

from tests.support.project import CHECKOUT, wait_for

SEARCHED = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(CHECKOUT / ".venv/services/bin")])
# A requeued job is held for `cred_expire`. One that is started any sooner fails on its revoked credential.
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
KillWait=15
AuthInfo=socket={folder}/munge/socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=4000 Gres=gpu:fake:4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=4000 Gres=gpu:fake:4
PartitionName=main Nodes=ALL Default=YES
PartitionName=other Nodes=ALL
"""


def program(name):
    return shutil.which(name, path=SEARCHED)


def lacking_for_slurm():
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not program(name)]:
        return f"{missing[0]} is not installed"
    if os.geteuid():
        return "only root can start slurmd"
    if not socket.gethostbyname(socket.gethostname().partition(".")[0]).startswith("127."):
        return "the host name does not resolve to loopback, so srun would listen off it"
    return None


def lacking_for_s3():
    return None if program("weed") else "SeaweedFS (`weed`) is not installed"


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


@contextlib.contextmanager
def daemon(folder, name, *arguments, **options):
    with (folder / f"{name}.log").open("ab") as log:
        command = [program(name), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Cluster:
    def __init__(self, folder):
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command):
        done = subprocess.run(
            command, env=os.environ | self.environment, capture_output=True, text=True, check=False
        )
        return done.stdout

    def jobs(self, states="PENDING,RUNNING"):
        """Their ids, by names such as `generate-1`."""
        listed = map(str.split, self("squeue", "-h", "-t", states, "-o", "%j %i").splitlines())
        return {name.removeprefix("baton-").rpartition("-")[0]: number for name, number in listed}

    def job(self, number):
        return dict(
            part.partition("=")[::2] for part in self("scontrol", "-o", "show", "job", number).split()
        )

    def empty(self):
        self("scancel", "--me")
        wait_for(lambda: not self("squeue", "-h"), 60)


@contextlib.contextmanager
def slurm_cluster():
    # Not under pytest's folder: munge wants a short path that everyone may enter.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as running:
        (folder := Path(name)).chmod(0o755)
        for part in ("munge", "state", "spool"):
            (folder / part).mkdir(0o755)
        host, cluster = socket.gethostname().partition(".")[0], Cluster(folder)
        (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=folder, ports=free_ports(3)))
        for number in range(4):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))  # as /dev/null
        (folder / "gres.conf").write_text(f"Name=gpu Type=fake File={folder}/gpu[0-3]\n")
        subprocess.run([program("mungekey"), "-c", "-k", folder / "munge/key"], check=True)
        files = (f"--{kind}-file={folder}/munge/{kind}" for kind in ("key", "pid", "seed"))
        running.enter_context(daemon(folder, "munged", "-F", f"--socket={folder}/munge/socket", *files))
        wait_for((folder / "munge/socket").exists, 30)
        for command in (("slurmctld", "-c"), ("slurmd", "-N", "n1"), ("slurmd", "-N", "n2")):
            running.enter_context(daemon(folder, *command, "-D", env=os.environ | cluster.environment))
        wait_for(lambda: cluster("sinfo", "-h", "-p", "main", "-o", "%D %t").strip() == "2 idle", 60)
        yield cluster


class ObjectStore:
    """`close` and `start` restart it with its data."""

    def __init__(self, folder):
        self.folder, self._running = folder, contextlib.ExitStack()
        names = [
            f"{server}.port{grpc}" for server in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")
        ]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "not-in-any-file",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        login = {"accessKey": "test", "secretKey": "not-in-any-file"}
        user = {"name": "test", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        self._server = self._running.enter_context(
            daemon(
                *(self.folder, "weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
                *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
                *("-s3", "-s3.port.iceberg=0", "-s3.config=users.json"),
                *(f"-{name}={port}" for name, port in self.ports.items()),
            )
        )
        wait_for(self._listens)

    def close(self):
        self._running.close()

    def _listens(self):
        assert self._server.poll() is None, (self.folder / "weed.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports["s3.port"])) == 0
