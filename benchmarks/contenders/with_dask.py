import distributed


def inc(x):
    return x + 1


def workers():
    return distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def one(x):
    return distributed.get_client().submit(inc, x, pure=False).result()


def group(n):
    client = distributed.get_client()
    return client.gather(client.map(inc, range(n), pure=False))


def chord(n):
    client = distributed.get_client()
    return client.submit(sum, client.map(inc, range(n), pure=False)).result()


def chain(n):
    client, value = distributed.get_client(), 0
    for _ in range(n):
        value = client.submit(inc, value, pure=False)
    return value.result()
