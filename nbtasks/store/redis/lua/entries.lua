-- Entries: small named values.

-- `id` is the run that the entry goes with, if any.
local function set_entry(space, key, value, id)
  if id then
    redis.call('HSET', prefix .. 'entry-runs:' .. space, key, id)
    redis.call('ZADD', prefix .. 'owned:' .. id, NO_STEP, struct.pack('csc0', 'e', space, key))
  else
    redis.call('HDEL', prefix .. 'entry-runs:' .. space, key)
  end
  redis.call('HSET', prefix .. 'entries:' .. space, key, value)
end

function operations.put_entry()
  local space, key, value, id = take(), take(), take(), take()
  if id and not run_of(id) then
    return refuse('unknown', id)
  end
  set_entry(space, key, value, id)
end

function operations.swap_entry()
  local space, key, has_old, old, new, id = take(), take(), take() == '1', take(), take(), take()
  if id and not run_of(id) then
    return refuse('unknown', id)
  end
  local found = redis.call('HGET', prefix .. 'entries:' .. space, key)
  if found == (has_old and old) then
    set_entry(space, key, new, id)
    return true
  end
  return found == new
end

local function delete_entry(space, key)
  redis.call('HDEL', prefix .. 'entries:' .. space, key)
  redis.call('HDEL', prefix .. 'entry-runs:' .. space, key)
end

function operations.delete_entries()
  local space, key = take(), take()
  if key then
    delete_entry(space, key)
  else
    redis.call('UNLINK', prefix .. 'entries:' .. space, prefix .. 'entry-runs:' .. space)
  end
end
