-- An executor's trip: outcomes in, a piece of the chores, and its next steps out.

local again = math.huge -- when it should look again if it gets nothing
local gates = {}

-- The steps of a sorted set's tickets, from rank `first` to `last`, and how many tickets there were.
local function steps_in(key, state, first, last, ...)
  local found, which, steps = call('ZRANGE', prefix .. key, first, last, ...), {}, {}
  for i = 1, #found do
    which[2 * i - 1], which[2 * i] = sub(found[i], 9, -7), sub(found[i], -6)
  end
  load_across_runs(which)
  for i = 1, #found do
    local run = runs[which[2 * i - 1]]
    local step = run and run.steps[which[2 * i]]
    if step and step[STATE] == state and sub(found[i], 1, 8) == pack('>d', step[DUE]) then
      steps[#steps + 1] = step
    else
      set_aside('an entry of ' .. key)
      tickets[key], again = tickets[key] or {}, 0
      tickets[key][found[i]] = false
    end
  end
  return steps, #found
end

local function queue_due_steps()
  write_tickets('delayed')
  local due = tonumber(call('ZRANGE', prefix .. 'delayed', 0, 0, 'WITHSCORES')[2]) or math.huge
  again = min(again, due)
  if due <= now then
    for _, step in ipairs((steps_in('delayed', DELAYED, '-inf', now, 'BYSCORE', 'LIMIT', 0, PIECE))) do
      move(step, QUEUED)
    end
  end
end

-- `wake` is when to queue the task's next THROTTLED step. An `override` below zero is none.
local function set_gate(task, opens, wake, override)
  gates[task] = {opens = opens, override = override}
  call('HSET', prefix .. 'gates', task, pack(GATE_FORMAT, opens, wake, override))
end

local function interval_of(step)
  local gate = gates[step[TASK]]
  return gate and gate.override >= 0 and gate.override or step[INTERVAL]
end

-- Returns the gate's next `wake`. A step that is let through sets a better one when it starts.
local function let_through(task)
  local key = 'throttled:' .. task
  write_tickets(key)
  local steps, count = steps_in(key, THROTTLED, 0, 0)
  local is_free = not steps[1] or interval_of(steps[1]) == 0
  for _, step in ipairs(steps[1] and is_free and steps_in(key, THROTTLED, 0, PIECE - 1) or steps) do
    move(step, QUEUED)
  end
  return count == 0 and math.huge or is_free and now or now + 1
end

local function open_gates()
  local found = call('HGETALL', prefix .. 'gates')
  for i = 1, #found, 2 do
    local task, ok, opens, wake, override = found[i], pcall(read, GATE_FORMAT, found[i + 1])
    if not ok then
      set_aside('the rate limit of ' .. task)
      opens, wake, override = 0, 0, -1
    end
    gates[task] = {opens = opens, override = override}
    if wake <= now then
      wake = let_through(task)
      set_gate(task, opens, wake, override)
    end
    again = min(again, wake)
  end
end

-- How many steps a batch that begins with this one may have. With none, the step leaves its lane.
local function batch_size(step, batches, others)
  local task, interval = step[TASK], interval_of(step)
  local gate = gates[task] or {opens = 0, override = -1}
  if is_halted(step[RUN]) then
    revoke(step)
  elseif interval == 0 then
    return band(step[FLAGS], ALONE) ~= 0 and 1 or math.max(1, min(batches[task] or others, PIECE))
  elseif gate.opens <= now then
    set_gate(task, now + interval, now + interval, gate.override)
    stirred[lane_of(step)] = PIECE
    return 1
  else
    move(step, THROTTLED)
    set_gate(task, gate.opens, gate.opens, gate.override)
  end
  again = 0
  return 0
end

local function pick(lane, batches, others)
  local key, picked, size, seen, window = 'lane:' .. lane, {}, 0, 0, 1
  write_tickets(key)
  repeat
    local steps, count = steps_in(key, QUEUED, seen, seen + window - 1)
    for i = 1, #steps do
      local step = steps[i]
      if size == 0 then
        size = batch_size(step, batches, others)
      elseif step[TASK] ~= picked[1][TASK] or band(step[FLAGS], ALONE) ~= 0 or interval_of(step) ~= 0
        or is_halted(step[RUN]) then
        return picked
      end
      if size > 0 then
        picked[#picked + 1] = step
        if #picked == size then
          return picked
        end
      end
    end
    -- The window widens as it goes, since a batch often ends at its second step.
    local is_exhausted = count < window
    seen, window = seen + count, min(8 * window, size > 0 and size - #picked or PIECE)
  until is_exhausted or seen >= PIECE
  return picked
end

local function claim(holder, hold)
  local lanes, batches, others, steps, held = {}, {}, tonumber(take()), {}, {}
  for i = 1, tonumber(take()) do
    lanes[i] = take()
  end
  for i = taken + 1, #ARGV, 2 do
    batches[ARGV[i]] = tonumber(ARGV[i + 1])
  end
  if tickets.delayed or call('EXISTS', prefix .. 'chores', prefix .. 'delayed', prefix .. 'gates') > 0 then
    do_chore()
    queue_due_steps()
    open_gates()
    again = has_chores() == 1 and 0 or again
  end
  for i = 1, #lanes do
    steps = pick(lanes[i], batches, others)
    if steps[1] then
      break
    end
  end
  for i = 1, #steps do
    local step = steps[i]
    clear_value(step)
    step[TOKEN], step[HOLDER], step[STARTED_AT] = step[TOKEN] + 1, holder, now
    move(step, STARTED)
    held[2 * i - 1], held[2 * i] = step[RUN].id, step[ID]
  end
  local record = steps[1] and cmsgpack.pack('', {}, held) or cmsgpack.pack(bell, lanes, held)
  if record ~= hold.record then
    end_idling(hold)
    call('HSET', prefix .. 'holds', holder, record)
  end
  for i = 1, #lanes do
    if steps[1] then
      stirred[lanes[i]] = stirred[lanes[i]] or 1 -- it may have been rung for another lane than it took from
    else
      call('ZADD', prefix .. 'idle:' .. lanes[i], now, bell)
    end
  end
  return steps
end

-- Returns the claims or, with none, the milliseconds after which to look again.
function operations.trip()
  local holder, paused = take(), save_outcomes(take())
  if paused then
    return refuse('paused', paused)
  elseif not ARGV[taken + 1] then
    return do_chore()
  end
  local hold, steps = hold_of(holder), {}
  if hold then
    steps = held_steps(holder, hold)
    steps = steps[1] and steps or claim(holder, hold)
  end
  return steps[1] and {describe(steps)} or math.ceil(1000 * min(math.max(again - now, 0), PATIENCE))
end
