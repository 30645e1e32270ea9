#!/usr/bin/env bash
# Runs a command beside a one-node SLURM with accounting, as root: scripts/one_node_slurm.sh make test-slurm
# It needs Debian's slurmctld, slurmd, slurmdbd, slurm-client, munge, mariadb-server and iproute2. The cluster has
# namespaces of its own, so it sees only the loopback address, and all of it ends with the command.
set -euo pipefail
if [[ $$ != 1 ]]; then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo takes IPv4 for unconfigured
hostname localhost
state=$(mktemp -d)
chmod 755 "$state"
trap 'kill $(jobs -pr); wait; rm -rf "$state"' EXIT

until_it_works() {
    local deadline=$((SECONDS + 60))
    while ((SECONDS < deadline)); do "$@" &>/dev/null && return; sleep 1; done
    echo "This never worked: $*" >&2
    tail "$state"/*.log >&2
    return 1
}

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=10
AccountingStorageType=accounting_storage/slurmdbd
AccountingStoragePass=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=localhost Default=YES
END
install -m 600 /dev/stdin "$state/slurmdbd.conf" <<END
AuthInfo=socket=$state/munge.socket
DbdHost=localhost
PidFile=$state/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
END

mungekey --keyfile "$state/munge.key"
munged --foreground --force --socket "$state/munge.socket" --key-file "$state/munge.key" \
    --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" &>"$state/munged.log" &
mkdir "$state/database"
mariadbd --no-defaults --user=root --datadir="$state/database" --socket="$state/database.socket" \
    --bind-address=127.0.0.1 --skip-grant-tables &>"$state/mariadbd.log" &
until_it_works test -S "$state/database.socket" -a -S "$state/munge.socket"
slurmdbd -D &>"$state/slurmdbd.log" &
until_it_works sacctmgr list cluster
slurmctld -D &>"$state/slurmctld.log" &
slurmd -D &>"$state/slurmd.log" &
until_it_works sh -c 'sinfo --noheader --format %T | grep -x idle'
"$@"
