"""The files behind a step's result, for the cache and for `resume()`.

`watching` sees what Python opens. Native code and child processes cannot be seen, so `net` lists what they could have
opened, from the strings in `mentions` and the paths in `leads`, and `opens` rules some out. `stamps` tells whether a
file has changed, and `usage` is what a step stores. `sources` are the files of a `@resource`, `places` the paths that
hold no data, and `reading` opens a file without harm to its locks.
"""
