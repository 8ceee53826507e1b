"""Errors of the file systems, the processes and the environment that a job runs in."""

KINDS = (
    (
        "AF_UNIX path",
        "A socket's path is too long. Point TMPDIR, and RAY_TMPDIR under Ray, at a short one.",
    ),
    (
        r"execve\(\): .*Permission denied",
        "Make that file executable, with chmod +x, or run it through bash or python.",
    ),
    (
        r"(\S+): command not found|execve\(\): (\S+):",
        r"The nodes do not find \1\2. Install it, or activate its environment inside the job's script.",
    ),
    (
        r"setaffinity|CPU number \d+ is not eligible|invalid CPU \d",
        "The job binds itself to CPUs that its cgroup does not have. Turn its NUMA or CPU binding off, or "
        "ask for the whole node.",
    ),
    (
        r"(?:FileNotFoundError|Stale file handle|JSONDecodeError).*(?:triton|torchinductor|compile_cache)",
        "The ranks race in one cache of compiled kernels. Put TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR "
        "on each node's own disk.",
    ),
    (
        "No locks available|Stale file handle|database is locked|unable to lock file|support flock",
        "The shared file system fails at locks, or at files that several nodes replace. Put that cache or "
        "directory on each node's own disk. For HDF5, set HDF5_USE_FILE_LOCKING=FALSE.",
    ),
    (
        r"\[Errno 5\]|\[Errno 10[78]\].*: '",
        "A file system or its server did not answer. Run the job again, without this node if it is always "
        "the same, and read the data from each node's own disk.",
    ),
    (
        r"No usable temporary directory|resource busy: '\S*\.nfs",
        "Point TMPDIR at a directory on the node's own disk that has room, and that the job may write.",
    ),
    (
        "getpwuid",
        "The container's user has no entry in /etc/passwd. Set USER and HOME, or mount that file.",
    ),
    (
        r"re-initialize \w+ in forked",
        "Start processes with the 'spawn' method (in vLLM, VLLM_WORKER_MULTIPROC_METHOD=spawn), or touch "
        "CUDA only after the fork.",
    ),
    (
        "context has already been set",
        "A library has chosen how processes start. Pass force=True to set_start_method, or use get_context.",
    ),
    (
        "(?:Can't|cannot) pickle (?:local |['<])|bootstrapping phase",
        "Spawned processes import the script again and get their arguments by pickle. Define functions at "
        "its top level, and guard it with if __name__ == '__main__'. For a DataLoader, num_workers=0 needs "
        "no pickle.",
    ),
    (
        "can't start new thread|pthread_create|Thread creation failed|OMP: Error #34"
        r"|BlockingIOError.*Resource temporarily|what\(\): +Resource temporarily"
        "|fork: (?:retry: )?Resource temporarily",
        "The job has reached a limit on threads: ulimit -u, or the container's on processes. Raise it, or "
        "set OMP_NUM_THREADS=1 and use fewer workers.",
    ),
    (
        "daemonic processes are not allowed",
        "A daemon process started another. Make the outer one no daemon, or use threads or num_workers=0.",
    ),
    (
        "PMIX ERROR.*gds_",
        "Have PMIx keep its data out of shared memory, with PMIX_MCA_gds=hash, or take a newer Open MPI.",
    ),
    (
        "Data unpack would read past end",
        "The nodes' MPIs differ, or two copies of hwloc or PMIx have loaded. Install one Open MPI, built "
        "with its own, on every node.",
    ),
    (
        r"wandb\.errors|No API key",
        "Give every node WANDB_API_KEY and a way to the server, or set WANDB_MODE=offline.",
    ),
    (
        "CERTIFICATE_VERIFY_FAILED",
        "Give the job the site's CA certificates, in SSL_CERT_FILE and REQUESTS_CA_BUNDLE.",
    ),
    (
        "'ascii' codec can't",
        "The job's locale is not UTF-8, as is common under a scheduler. Set PYTHONUTF8=1.",
    ),
)
