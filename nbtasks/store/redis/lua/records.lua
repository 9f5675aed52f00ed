-- Every script begins with this file. It loads runs and steps on demand, and `commit` writes back what changed.
-- Names in capitals are replaced by the Python constants of those names: see scripts.py.
-- Every call makes all of a script's functions anew, at a cost for each local that they share. So library functions
-- have no local aliases.
--
-- Keys, format 2. Each begins with the prefix and ":/". No prefix has a slash of its own, and a user's text
-- comes only after the colon that ends a key's kind, so that no two keys can be spelled alike.
--
--   format              string  the number of this layout
--   run:<id>            hash    all of a run; <step> is a step's number as six hex digits
--                                 m            its counters (RUN_FORMAT)
--                                 n, c         its name and its context
--                                 k            is there if the run is kept
--                                 s            the scope of its SCOPED steps
--                                 <step>       the step's state (STEP_FORMAT)
--                                 d<step>      its call, a zero byte, and its arguments
--                                 v<step>      its value
--                                 f<step><n>   the nth piece of its successors, where they are many
--                                 k<task>      the cap of its CAPPED steps of that task
--                                 w<step>      its needs, where it is marked as having some
--                                 e<n>         the nth event
--   notes:<id>          zset    the fields of a run's events, scored by the step that they name
--   owned:<id>          zset    the blobs, fixed ids, entries and name that go with a run, scored by step
--   runs, open:<owner>  zset    all runs, and those with open steps, by creation
--   named:<name>        zset    the runs that a user gave this name, by creation
--   held                zset    HELD runs, by when their holds lapse
--   reviews             zset    runs, by when housekeeping has to look at them
--   lane:<lane>         zset    tickets of QUEUED steps, by priority and run; a ticket is due time, run id and step
--   needs-lanes:<lane>  set     the lanes for needs beside that one, which have tickets
--   throttled:<gate>    zset    tickets of THROTTLED steps, likewise; a gate's name is a task's, and then any scope
--   capped:<lane> <gate>  zset  those of a lane's tickets whose steps are CAPPED; a zero byte comes before the gate
--   running:<gate>      set     step and run id of each CAPPED step that is STARTED
--   caps                hash    gate -> what replaces its steps' own cap
--   turns               hash    a priority and one of those two keys -> whose turn it is there
--   delayed             zset    tickets of DELAYED steps, by due time
--   depths:<owner>      hash    queue -> how many steps are QUEUED there
--   gates               hash    gate -> the state of its rate limit
--   chores              list    deferred work
--   ids                 hash    fixed id -> step and run id
--   blob:<digest>       string  expires only until a run takes it on
--   blob-uses           hash    digest -> how many uses it has
--   workers             hash    worker -> its last heartbeat
--   leases, holds       hash    holder -> when its lease ends; holder -> what it claimed, or where it idles
--   idle:<lane>         zset    the waiters of the executors that are idle in this lane
--   timekeeper:<lane>   string  the one among them that wakes for timers; expires
--   bell:<waiter>       zset    has a member to wake up the waiter, a client thread that blocks on it; expires
--   once:<waiter>       string  that thread's last reply to a call that must not be done twice; expires
--   mail:<box>          list    messages, announced by mail-bell:<box>; both expire
--   entries:<space>     hash    key -> value; entry-runs:<space> has key -> the run that it goes with

local prefix, now, waiter = ARGV[2], tonumber(ARGV[3]), ARGV[4]
if not now then
  local time = redis.call('TIME')
  now = time[1] + time[2] / 1e6
end

local operations = {}
local taken = 5
local reply = {'', false} -- a refusal, the result, and then a line for each thing that was set aside
local runs, tickets, depths = {}, {}, {}
local lanes_to_wake = {} -- lanes whose idle executors may have work
local timers = {} -- lane -> true if it got a timer which is due soon, false if it may only have lost its timekeeper

local function take()
  taken = taken + 1
  return ARGV[taken]
end

local function refuse(reason, detail)
  reply[1] = reason
  return detail
end

local function set_aside(what)
  reply[#reply + 1] = what
end

-- Lua can spread only a few thousand values over one call.
local function call_with(command, key, items)
  for first = 1, #items, 4000 do
    redis.call(command, key, unpack(items, first, math.min(first + 3999, #items)))
  end
end

local function hex(number)
  return string.format('%06x', number)
end

local function wake(key)
  redis.call('ZADD', key, '0', '')
  redis.call('EXPIRE', key, GRACE_PERIOD)
end

local function wake_all(waiters)
  for first = 1, #waiters, WAITER_SIZE do
    wake(prefix .. 'bell:' .. string.sub(waiters, first, first + WAITER_SIZE - 1))
  end
end

local function new_run(id, ok, status, has_output, head, size, total, open, failed, events, deferred, bytes,
                       created, updated, keep_success, keep_failure, owner, pauser, listeners)
  if not ok then
    set_aside('the record of run ' .. id)
  end
  runs[id] = ok and {
    id = id, key = prefix .. 'run:' .. id, status = status, has_output = has_output, head = head, size = size,
    total = total, open = open, failed = failed, events = events, deferred = deferred, bytes = bytes, created = created,
    updated = updated, keep_success = keep_success, keep_failure = keep_failure, owner = owner, pauser = pauser,
    listeners = listeners, listed = status ~= STAGING and status ~= HELD and open > 0 and owner, steps = {},
    changed = {}, fields = {}, moves = {}, scores = {},
  }
  return runs[id]
end

local function run_of(id)
  if runs[id] == nil then
    local record = redis.call('HGET', prefix .. 'run:' .. id, 'm')
    runs[id] = record and new_run(id, pcall(struct.unpack, RUN_FORMAT, record))
  end
  return runs[id]
end

local function touch(run)
  run.dirty = true
  if run.status ~= STAGING then
    run.updated = now
  end
end

local function defer(run, kind, first, last)
  run.deferred, run.dirty = run.deferred + 1, true
  redis.call('RPUSH', prefix .. 'chores', cmsgpack.pack(run.id, kind, first, last))
end

local function end_hold(run)
  if run.status == HELD then
    redis.call('ZREM', prefix .. 'held', run.id)
  end
end

local function cancel(run)
  if run.status == ACTIVE or run.status == PAUSED or run.status == HELD then
    end_hold(run)
    run.status = CANCELLED
    touch(run)
    defer(run, SWEEP, 0, run.size - 1)
  end
end

-- Marks a step for `commit` to write.
local function change(step)
  if step[UNCHANGED] then
    local changed = step[RUN].changed
    changed[#changed + 1], step[UNCHANGED] = step, false
  end
end

-- Nothing says what an unreadable step led to, so its run is cancelled rather than left waiting.
local function stand_in(run, id, state)
  set_aside('step ' .. tonumber(id, 16) .. ' of run ' .. run.id .. ', which is now cancelled')
  local step = {run, id, true, struct.unpack(STEP_FORMAT, string.rep('\0', 200))}
  step[STATE], step[SOURCE], step[CAUSE] = state, NO_STEP, NO_CAUSE
  change(step)
  cancel(run)
  return step
end

-- Puts steps in `run.steps`, where one that does not exist is false.
local function load_steps(run, ids, likely_state)
  local steps, wanted, count = run.steps, {}, 0
  for i = 1, #ids do
    local id = ids[i]
    if steps[id] == nil then
      count = count + 1
      wanted[count], steps[id] = id, false
    end
  end
  for first = 1, count, 4000 do
    local records = redis.call('HMGET', run.key, unpack(wanted, first, math.min(first + 3999, count)))
    for i = 1, #records do
      if records[i] then
        local id = wanted[first + i - 1]
        local step = {run, id, pcall(struct.unpack, STEP_FORMAT, records[i])}
        steps[id] = step[UNCHANGED] and step or stand_in(run, id, likely_state or WAITING)
      end
    end
  end
  return steps
end

local function step_of(run, id)
  return run.steps[id] or load_steps(run, {id})[id]
end

-- For steps of many runs: `which` has run id, step, run id, step... Each run is read once.
local function load_across_runs(which)
  local wanted = {}
  for i = 1, #which, 2 do
    local ids = wanted[which[i]] or {}
    wanted[which[i]], ids[#ids + 1] = ids, which[i + 1]
  end
  for id, ids in pairs(wanted) do
    if run_of(id) then
      load_steps(runs[id], ids)
    end
  end
end

local function log(run, kind, number, data)
  local field = 'e' .. run.events
  run.fields[field] = struct.pack(EVENT_FORMAT, kind, number) .. data
  run.events, run.bytes, run.logged = run.events + 1, run.bytes + #data, true
  if number >= 0 then
    redis.call('ZADD', prefix .. 'notes:' .. run.id, number, field)
  end
  if kind == OUTPUT or kind == DISPLAY then
    run.has_output = 1
  end
  touch(run)
end

-- `tickets[key][ticket]` is a score to add it with, or false to remove it.
local function write_tickets(key)
  if not tickets[key] then
    return
  end
  local added, removed = {}, {}
  for ticket, score in pairs(tickets[key]) do
    if score then
      local count = #added
      added[count + 1], added[count + 2] = score, ticket
    else
      removed[#removed + 1] = ticket
    end
  end
  tickets[key] = nil
  call_with('ZREM', prefix .. key, removed)
  call_with('ZADD', prefix .. key, added)
end

local function save(run)
  if run.moves[1] then
    log(run, STATES, NO_STEP, cjson.encode(run.moves))
  end
  if run.logged then
    wake_all(run.listeners)
    run.listeners = ''
  end
  local fields, count, changed = {'m', struct.pack(
    RUN_FORMAT, run.status, run.has_output, run.head, run.size, run.total, run.open, run.failed, run.events,
    run.deferred, run.bytes, run.created, run.updated, run.keep_success, run.keep_failure, run.owner, run.pauser,
    run.listeners
  )}, 2, run.changed
  for i = 1, #changed do
    local step = changed[i]
    fields[count + 1], fields[count + 2] = step[ID], struct.pack(STEP_FORMAT, unpack(step, STATE, NEXT))
    count = count + 2
  end
  for field, value in pairs(run.fields) do
    fields[count + 1], fields[count + 2], count = field, value, count + 2
  end
  call_with('HSET', run.key, fields)
  local listed = run.status ~= STAGING and run.status ~= HELD and run.open > 0 and run.owner
  if run.listed and run.listed ~= listed then
    redis.call('ZREM', prefix .. 'open:' .. run.listed, run.id)
  end
  if listed and run.listed ~= listed then
    redis.call('ZADD', prefix .. 'open:' .. listed, run.created, run.id)
  end
end

-- See store/timers.py. One that is no longer idle has given up the job.
local function timekeeper_of(lane)
  local keeper = redis.call('GET', prefix .. 'timekeeper:' .. lane)
  return keeper and redis.call('ZSCORE', prefix .. 'idle:' .. lane, keeper) and keeper
end

-- Nobody idles in a lane for needs. Workers hear by mail that it has steps.
local function list_needs_lane(lane, parent, has_steps)
  if not has_steps then
    redis.call('SREM', prefix .. 'needs-lanes:' .. parent, lane)
  elseif redis.call('SADD', prefix .. 'needs-lanes:' .. parent, lane) == 1 then
    for _, worker in ipairs(redis.call('HKEYS', prefix .. 'workers')) do
      local box = prefix .. 'mail:' .. worker
      if redis.call('LINDEX', box, -1) ~= BACKLOG_LETTER then
        redis.call('RPUSH', box, BACKLOG_LETTER)
        redis.call('EXPIRE', box, GRACE_PERIOD)
        wake(prefix .. 'mail-bell:' .. worker)
      end
    end
  end
end

-- One for each lane with work; if it leaves some, it wakes the next. And one for each lane's timers.
local function wake_executors()
  local needy = {}
  for lane in pairs(lanes_to_wake) do
    needy[lane] = redis.call('EXISTS', prefix .. 'lane:' .. lane) == 1 or nil
    local mark = string.find(lane, NEEDS_MARK, 1, true)
    if mark then
      list_needs_lane(lane, string.sub(lane, 1, mark - 1), needy[lane])
    end
  end
  for lane, is_new in pairs(timers) do
    local timekeeper = timekeeper_of(lane)
    if not timekeeper then
      needy[lane] = true
    elseif is_new then
      wake_all(timekeeper)
    end
  end
  for lane in pairs(needy) do
    wake_all(redis.call('ZPOPMAX', prefix .. 'idle:' .. lane)[1] or '')
  end
end

local function commit()
  for _, run in pairs(runs) do
    if run and (run.dirty or run.changed[1]) then
      save(run)
    end
  end
  for key in pairs(tickets) do
    write_tickets(key)
  end
  for owner, queues in pairs(depths) do
    for queue, more in pairs(queues) do
      if more ~= 0 and redis.call('HINCRBY', prefix .. 'depths:' .. owner, queue, more) <= 0 then
        redis.call('HDEL', prefix .. 'depths:' .. owner, queue)
      end
    end
  end
  wake_executors()
end
