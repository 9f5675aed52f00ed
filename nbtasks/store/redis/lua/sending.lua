-- Writing runs, with their fixed ids and blobs.

local function take_list()
  local items = {}
  for i = 1, tonumber(take()) do
    items[i] = take()
  end
  return items
end

-- A parcel is a piece of a plan: fixed ids (each a step and its id), digests of blobs, and fields of the run.
local function take_parcel(id)
  local parcel = {ids = take_list(), digests = take_list(), user = tonumber(take())}
  for _, fixed in ipairs(parcel.ids) do
    -- Within one run an id may move: a step that is tried again stages its replacement again.
    local place = redis.call('HGET', prefix .. 'ids', string.sub(fixed, 7))
    if place and string.sub(place, 7) ~= id then
      return nil, refuse('duplicate', string.sub(fixed, 7))
    end
  end
  local missing = {}
  for i, digest in ipairs(parcel.digests) do
    if redis.call('EXISTS', prefix .. 'blob:' .. digest) == 0 then
      missing[#missing + 1] = i - 1
    end
  end
  if missing[1] then
    return nil, refuse('missing', missing)
  end
  return parcel
end

local function write_parcel(run, parcel)
  local owned = prefix .. 'owned:' .. run.id
  for _, fixed in ipairs(parcel.ids) do
    redis.call('HSET', prefix .. 'ids', string.sub(fixed, 7), string.sub(fixed, 1, 6) .. run.id)
    redis.call('ZADD', owned, NO_STEP, 'i' .. string.sub(fixed, 7))
  end
  local user = parcel.user == NO_STEP and '------' or hex(parcel.user)
  for _, digest in ipairs(parcel.digests) do
    if redis.call('ZADD', owned, parcel.user, 'b' .. user .. digest) == 1 then
      redis.call('HINCRBY', prefix .. 'blob-uses', digest, 1)
      redis.call('PERSIST', prefix .. 'blob:' .. digest)
      run.bytes = run.bytes + redis.call('STRLEN', prefix .. 'blob:' .. digest)
    end
  end
  -- Fields that are there came from this same parcel, and may have changed since.
  if ARGV[taken + 1] and redis.call('HEXISTS', run.key, ARGV[taken + 1]) == 0 then
    redis.call('HSET', run.key, unpack(ARGV, taken + 1))
    for i = taken + 2, #ARGV, 2 do
      run.bytes = run.bytes + #ARGV[i] + FIELD_OVERHEAD
    end
  end
  run.dirty, run.updated = true, now
end

local function activate(run)
  end_hold(run)
  run.status = ACTIVE
  touch(run)
  redis.call('ZADD', prefix .. 'runs', run.created, run.id)
  if run.size <= PIECE then
    sweep(run, OPEN, 0, run.size - 1)
    release()
  else
    defer(run, OPEN, 0, run.size - 1)
  end
end

-- Shows a run that is all written: with a lease as HELD, and with 0 as sent.
local function show(run, lease)
  if lease == 0 then
    return activate(run)
  end
  run.status = HELD
  touch(run)
  redis.call('ZADD', prefix .. 'runs', run.created, run.id)
  redis.call('ZADD', prefix .. 'held', now + lease, run.id)
end

-- A run that is about to be written to. One that is being deleted has `updated` at zero.
local function growing_run()
  local run = run_of(take())
  if run and run.updated > 0 then
    return run
  end
  refuse(run and 'given up' or 'unknown')
end

-- Returns the run's status, whether it is new, and how much deferred work it has.
function operations.submit()
  local id, name, owner, context = take(), take(), take(), take()
  local head, size, keep_success, keep_failure, is_whole, is_named, lease = unpack(cmsgpack.unpack(take()))
  local run = run_of(id)
  if run then
    if run.status == HELD and lease == 0 then
      activate(run)
    end
    return run.updated == 0 and refuse('given up') or {run.status, 0, run.deferred}
  end
  local parcel, detail = take_parcel(id)
  if not parcel then
    return detail
  end
  run = new_run(id, true, STAGING, 0, head, size, size, size, 0, 0, 0, 0, now, now, keep_success, keep_failure,
    owner, '', '')
  run.fields.n, run.fields.c = name, context
  if is_named then
    run.fields.k = ''
    redis.call('ZADD', prefix .. 'named:' .. name, run.created, id)
    redis.call('ZADD', prefix .. 'owned:' .. id, NO_STEP, 'n' .. name)
  end
  write_parcel(run, parcel)
  local keep = math.min(keep_success, keep_failure)
  redis.call('ZADD', prefix .. 'reviews', now + (is_whole and keep or math.min(keep, GRACE_PERIOD)), id)
  if is_whole then
    show(run, lease)
  end
  return {run.status, 1, run.deferred}
end

function operations.stage()
  local run = growing_run()
  if run then
    local parcel, detail = take_parcel(run.id)
    return parcel and write_parcel(run, parcel) or detail
  end
end

function operations.activate()
  local run = growing_run()
  if run and run.status == STAGING then
    show(run, tonumber(take()))
  end
end

function operations.reserve()
  local run = growing_run()
  if run then
    local first = run.size
    run.size, run.dirty = first + take(), true
    return first
  end
end

-- As `growing_run`, but one that is being resumed is refused too.
local function changing_run()
  local run = growing_run()
  if run and run.status == PAUSED then
    return refuse('paused')
  end
  return run
end

-- Returns whether the members are part of the run, and how much deferred work it has.
function operations.extend()
  local run = changing_run()
  if not run then
    return
  end
  local first, size, members = unpack(cmsgpack.unpack(take()))
  local join, first_head = step_of(run, hex(run.head)), step_of(run, hex(members[1][3]))
  if first_head[STATE] ~= STAGED then
    return {1, run.deferred}
  elseif run.status ~= ACTIVE or join[STATE] == REVOKED then
    return {0, 0}
  end
  if join[STATE] >= SUCCESS then
    run.open, join[ENDED_AT] = run.open + 1, 0
    move(join, WAITING)
  end
  join[FLAGS], join[WAITS] = bit.bor(join[FLAGS], GREW), join[WAITS] + #members
  change(join)
  set_state(first_head, WAITING) -- this is what tells a repeat, even before the deferred work is done
  for _, member in ipairs(members) do
    log(run, GROWN, run.head, cjson.encode({NO_STEP, unpack(member)}))
  end
  run.total, run.open = run.total + size, run.open + size
  if size <= PIECE then
    sweep(run, OPEN, first, first + size - 1)
    release()
  else
    defer(run, OPEN, first, first + size - 1)
  end
  return {1, run.deferred}
end

function operations.withdraw()
  local run = changing_run()
  if not run then
    return
  end
  local ids = {unpack(ARGV, taken + 1)}
  local steps = load_steps(run, ids)
  for _, id in ipairs(ids) do
    local step = steps[id]
    if step and step[STATE] > STAGED and step[STATE] < STARTED and bit.band(step[FLAGS], REPLACED) == 0 then
      revoke(step)
    end
  end
end
