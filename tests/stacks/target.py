"""A process with a thread in each kind of wait, and a forked child. It prints their ids."""

import json
import os
import socket
import threading
import time

ids, stay = {}, socket.socketpair()


def sleeps():
    time.sleep(600)  # sleeps


def reads_a_pipe():
    os.read(os.pipe()[0], 1)  # reads_a_pipe


def reads_a_socket():
    stay[0].recv(1)  # reads_a_socket


def times_out():
    """It waits as long as a thread does for the GIL, in the same kernel function."""
    lock = threading.Lock()
    lock.acquire()
    while True:
        lock.acquire(timeout=0.005)  # times_out


def numbers():
    while True:
        yield sum(range(100_000))  # numbers


def größe_数():
    for _ in numbers():
        pass


def in_a_child():
    os.read(0, 1)  # in_a_child


def start(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    ids[function.__name__] = thread.native_id


if not (child := os.fork()):
    in_a_child()
    os._exit(0)
for each in (sleeps, reads_a_pipe, reads_a_socket, times_out):
    start(each)
print(json.dumps(ids | {"in_a_child": child, "numbers": os.getpid()}), flush=True)
größe_数()
