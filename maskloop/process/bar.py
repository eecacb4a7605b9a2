"""tqdm's progress bar, set up to leave nothing behind."""

import threading

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]  # It takes no argument at run time.
    monitor_interval = 0  # Otherwise tqdm leaves a thread behind.


Bar.set_lock(threading.RLock())  # tqdm's own lock is a named semaphore, which a kill would leak.
