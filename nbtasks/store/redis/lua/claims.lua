-- What an executor holds, and how claims are sent to it.

-- A hold is the executor's waiter and lanes while it is idle, and a list of run id, step, ... that it claimed.
-- After `finish_and_claim_more` it also has that call's serial, and a list of what that call claimed.
local function hold_of(holder)
  local record = redis.call('HGET', prefix .. 'holds', holder)
  if record then
    local ok, idle_waiter, lanes, held, serial, newest = pcall(cmsgpack.unpack, record)
    if ok and type(held) == 'table' then
      return {waiter = idle_waiter, lanes = lanes, held = held, serial = serial, newest = newest, record = record}
    end
    set_aside('the hold of executor ' .. holder)
    return {waiter = '', lanes = {}, held = {}}
  end
end

local function held_steps(holder, hold)
  local held, steps = hold.held, {}
  load_across_runs(held)
  for i = 1, #held, 2 do
    local step = runs[held[i]] and runs[held[i]].steps[held[i + 1]]
    if step and step[STATE] == STARTED and step[HOLDER] == holder then
      steps[#steps + 1] = step
    end
  end
  return steps
end

local function end_idling(hold)
  for _, lane in ipairs(hold.lanes) do
    redis.call('ZREM', prefix .. 'idle:' .. lane, hold.waiter)
  end
end

-- Adds one run's id and context to `sent`, with the fields that its claims need, and returns those by name.
local function fetch_for_claims(run, steps, sent)
  local fields, sources, found = {'c'}, {}, {}
  for i = 1, #steps do
    local step = steps[i]
    fields[#fields + 1] = 'd' .. step[ID]
    if step[SOURCE] ~= NO_STEP and not found[step[SOURCE]] then
      local id = hex(step[SOURCE])
      found[step[SOURCE]], sources[#sources + 1], fields[#fields + 1] = id, id, 'v' .. id
    end
  end
  load_steps(run, sources, SKIPPED)
  local values = redis.call('HMGET', run.key, unpack(fields))
  for i = 1, #fields do
    found[fields[i]] = run.fields[fields[i]] or values[i] or ''
  end
  sent[#sent + 1] = {run.id, found.c}
  found.index = #sent - 1
  return found
end

-- Returns the runs, and three items for each claim. A source's value is false if it is the claim before's.
local function describe(steps)
  local by_run, found_by_run, sent, items, last_source = {}, {}, {}, {}, nil
  for i = 1, #steps do
    local some = by_run[steps[i][RUN]] or {}
    by_run[steps[i][RUN]], some[#some + 1] = some, steps[i]
  end
  for run, some in pairs(by_run) do
    found_by_run[run] = fetch_for_claims(run, some, sent)
  end
  for i = 1, #steps do
    local step = steps[i]
    local found = found_by_run[step[RUN]]
    local source = step[RUN].steps[found[step[SOURCE]]]
    items[3 * i - 2] = struct.pack(
      CLAIM_FORMAT, found.index, tonumber(step[ID], 16), step[TOKEN], step[FLAGS], step[PRIORITY], step[SOURCE],
      step[USES], step[RETRIES], step[LOSSES], source and source[STATE] or -1, source and source[FLAGS] or 0,
      step[TASK], step[QUEUE]
    )
    items[3 * i - 1] = found['d' .. step[ID]]
    items[3 * i] = source and source ~= last_source and found['v' .. source[ID]] or false
    last_source = source
  end
  return sent, items
end
