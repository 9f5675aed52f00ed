-- Deferred work, and deleting runs. A run is hidden first, and its own keys go once nothing else refers to it.

local budget = PIECE

function operations.drain()
  do_deferred()
  return has_deferred()
end

local function delete_belonging(run, item)
  local kind = string.sub(item, 1, 1)
  if kind == 'b' then
    end_blob_use(run, item)
  elseif kind == 'i' then
    redis.call('HDEL', prefix .. 'ids', string.sub(item, 2))
  elseif kind == 'n' then
    redis.call('ZREM', prefix .. 'named:' .. string.sub(item, 2), run.id)
  elseif kind == 'e' then
    local space, rest = struct.unpack('s', item, 2)
    if redis.call('HGET', prefix .. 'entry-runs:' .. space, string.sub(item, rest)) == run.id then
      delete_entry(space, string.sub(item, rest))
    end
  end
end

-- Says whether any of the run is left. It may have no readable record.
local function delete_piece(id)
  local run = run_of(id)
  if run and run.updated > 0 then
    if run.open > 0 and run.status ~= STAGING and run.status ~= HELD then
      defer(run, SWEEP, 0, run.size - 1) -- takes its tickets out of the lanes
    end
    end_hold(run)
    run.status, run.updated, run.dirty = STAGING, 0, true
    redis.call('ZREM', prefix .. 'runs', id)
    redis.call('ZADD', prefix .. 'reviews', 0, id)
  end
  if run and run.deferred > 0 and has_deferred() == 1 then
    budget = 0
    do_deferred()
    return true
  end
  local items = redis.call('ZPOPMIN', prefix .. 'owned:' .. id, PIECE)
  for i = 1, #items, 2 do
    delete_belonging(run or {id = id, bytes = 0}, items[i])
  end
  budget = budget - #items / 2
  if #items == 2 * PIECE then
    return true
  end
  redis.call('UNLINK', prefix .. 'run:' .. id, prefix .. 'notes:' .. id) -- the server frees these in the background
  redis.call('ZREM', prefix .. 'runs', id)
  redis.call('ZREM', prefix .. 'reviews', id)
  if run and run.listed then
    redis.call('ZREM', prefix .. 'open:' .. run.listed, id)
  end
  runs[id] = false
end

function operations.delete()
  local run = run_of(take())
  return run and (run.open == 0 or run.status == STAGING) and delete_piece(run.id)
end

function operations.forget()
  local run, id = run_of(take()), take()
  local step = run and id and step_of(run, id)
  if step then
    step[FLAGS] = bit.bor(step[FLAGS], FORGOTTEN)
    change(step)
    if run.open == 0 then
      drop_value(step)
    end
  elseif run and not id then
    run.keep_success, run.keep_failure, run.dirty = 0, 0, true
    redis.call('HDEL', run.key, 'k')
    redis.call('ZADD', prefix .. 'reviews', 0, run.id)
  end
end

function operations.keep()
  local id, is_kept = take(), take() == '1'
  local run = run_of(id)
  if not run or run.status == STAGING then
    return refuse('unknown', id)
  elseif is_kept then
    redis.call('HSET', run.key, 'k', '')
  elseif redis.call('HDEL', run.key, 'k') == 1 and run.status ~= PAUSED then
    redis.call('ZADD', prefix .. 'reviews', now + math.min(run.keep_success, run.keep_failure), id)
  end
end

local function drop_finished_rounds()
  for _, field in ipairs(redis.call('HKEYS', prefix .. 'turns')) do
    local priority, key = string.match(field, '^(%-?%d+) (.*)')
    if not key or redis.call('ZCOUNT', prefix .. key, priority, '(' .. (priority + 1)) == 0 then
      redis.call('HDEL', prefix .. 'turns', field)
    end
  end
end

-- A step whose record was damaged or evicted would hold its place under the cap for ever. It checks a sample.
local function drop_lost_steps(task)
  local key = prefix .. 'running:' .. task
  for _, member in ipairs(redis.call('SRANDMEMBER', key, PIECE / 10)) do
    local run = run_of(string.sub(member, 7))
    local step = run and step_of(run, string.sub(member, 1, 6))
    if not (step and step[STATE] == STARTED) then
      redis.call('SREM', key, member)
    end
  end
end

-- Drops what is stale, and returns the runs to review, each with its owner if it has open steps.
function operations.due()
  local workers, gates, due = redis.call('HGETALL', prefix .. 'workers'), redis.call('HGETALL', prefix .. 'gates'), {}
  for i = 1, #workers, 2 do
    local ok, _, deadline = pcall(struct.unpack, '<dd', workers[i + 1])
    if not ok or deadline < now - GRACE_PERIOD then
      redis.call('HDEL', prefix .. 'workers', workers[i])
    end
  end
  for i = 1, #gates, 2 do
    local ok, opens, _, override = pcall(struct.unpack, GATE_FORMAT, gates[i + 1])
    if ok and override < 0 and opens < now and redis.call('EXISTS', prefix .. 'throttled:' .. gates[i]) == 0 then
      redis.call('HDEL', prefix .. 'gates', gates[i])
    end
    drop_lost_steps(gates[i])
  end
  drop_finished_rounds()
  for i, id in ipairs(redis.call('ZRANGE', prefix .. 'reviews', '-inf', now, 'BYSCORE', 'LIMIT', 0, 100)) do
    local run = run_of(id)
    due[i] = {id, run and run.open > 0 and run.owner or ''}
  end
  return due
end

local function review(id, gone_owner)
  local run = run_of(id)
  if not run then
    redis.call('ZREM', prefix .. 'held', id)
    return delete_piece(id)
  end
  local keep = (run.failed > 0 or run.open > 0) and run.keep_failure or run.keep_success
  local time = run.updated + ((run.status == STAGING or run.status == PAUSED) and GRACE_PERIOD or keep)
  if run.status == PAUSED then
    if time <= now then
      cancel(run)
    end
  elseif run.status == HELD then
    time = now + GRACE_PERIOD
  elseif run.status ~= STAGING and redis.call('HEXISTS', run.key, 'k') == 1 then
    time = math.huge
  elseif run.status ~= STAGING and run.open > 0 and (run.owner == '' or run.owner ~= gone_owner) then
    time = now + math.max(math.min(run.keep_success, run.keep_failure), 1)
  elseif time <= now then
    return delete_piece(id)
  end
  redis.call('ZADD', prefix .. 'reviews', time, id)
end

function operations.review()
  while ARGV[taken + 1] and budget > 0 do
    review(take(), take())
  end
end

-- Only a blob that no run has taken has an expiry.
function operations.discard_uploads()
  for i = taken + 1, #ARGV do
    if redis.call('TTL', prefix .. 'blob:' .. ARGV[i]) >= 0 then
      redis.call('DEL', prefix .. 'blob:' .. ARGV[i])
    end
  end
end
