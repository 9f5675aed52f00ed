-- Runs that are written before a database's commit, and start only after it. sending.lua writes them.

local function held_run()
  local run = run_of(take())
  return run and run.status == HELD and run
end

function operations.renew_holds()
  local deadline = now + take()
  for i = taken + 1, #ARGV do
    redis.call('ZADD', prefix .. 'held', 'XX', deadline, ARGV[i])
  end
end

function operations.lapsed_holds()
  return redis.call('ZRANGE', prefix .. 'held', '-inf', now, 'BYSCORE')
end

-- Says whether it has left deferred work.
function operations.release()
  local run = held_run()
  if run then
    run.owner, run.fields.c = take(), take()
    activate(run)
    return run.deferred > 0
  end
end

-- Says whether any of the run is left to delete.
function operations.discard()
  local run = held_run()
  return run and delete_piece(run.id)
end
