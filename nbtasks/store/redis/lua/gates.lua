-- Rate limits and caps. A task's gate is closed for one interval after each start, and while as many of its steps run
-- as its cap allows. Its steps wait as THROTTLED meanwhile.
--
--   opens     when the next step may start
--   wake      when to queue the next THROTTLED step
--   override  replaces the steps' own interval, unless it is below zero
--   written   when it was last saved, which shows if the clock has gone back
--   admitted  the step and the run id of the one that was let through, until any starts
--
-- A gate's `task` is what `gate_name_of` gives. A record that `set_interval` wrote ends after the first three.

local gates, has_read_gates = {}, false
local caps = {} -- task -> what replaces its steps' own cap

local function gate_of(task)
  return gates[task] or {task = task, opens = 0, wake = 0, override = -1, written = 0, admitted = ''}
end

local function read_gate(task, record)
  local gate, rest = gate_of(task), nil
  gate.opens, gate.wake, gate.override, rest = struct.unpack(GATE_FORMAT, record)
  if rest <= #record then
    gate.written, gate.admitted = struct.unpack('<ds', record, rest)
  end
  return gate
end

local function save_gate(gate)
  gates[gate.task] = gate
  local record = struct.pack(GATE_FORMAT, gate.opens, gate.wake, gate.override)
    .. struct.pack('<ds', now, gate.admitted)
  redis.call('HSET', prefix .. 'gates', gate.task, record)
end

local function cap_override_of(step)
  return next(caps) and caps[gate_name_of(step)]
end

local function interval_of(step)
  local gate = next(gates) and gates[gate_name_of(step)]
  return gate and gate.override >= 0 and gate.override or step[INTERVAL]
end

-- Zero for none.
local function cap_of(step)
  local run, task, override = step[RUN], step[TASK], cap_override_of(step)
  if override or bit.band(step[FLAGS], CAPPED) == 0 then
    return override or 0
  end
  run.caps = run.caps or {}
  run.caps[task] = run.caps[task] or tonumber(redis.call('HGET', run.key, 'k' .. task)) or 0
  return run.caps[task]
end

local running = {} -- task -> how many count towards its cap, with those that are about to be claimed

-- How many more steps like this one may start, up to a piece.
local function room_for(step)
  local cap = cap_of(step)
  if cap == 0 then
    return PIECE
  end
  local task = gate_name_of(step)
  running[task] = running[task] or redis.call('SCARD', prefix .. 'running:' .. task)
  return math.max(math.min(cap - running[task], PIECE), 0)
end

-- The step that the gate let through, while that is waiting in its lane.
local function admitted_by(gate)
  local run = gate.admitted ~= '' and run_of(string.sub(gate.admitted, 7))
  local step = run and not is_halted(run) and step_of(run, string.sub(gate.admitted, 1, 6))
  return step and step[STATE] == QUEUED and step
end

-- Queues the steps whose turn it is, and returns the gate's next `wake`. With a rate limit that is one step, which sets
-- a better `wake` as it starts.
local function let_through(gate, most)
  local key = 'throttled:' .. gate.task
  local turn = next_turn(key, THROTTLED)
  if not turn then
    return math.huge
  end
  local step = steps_in_turn(turn, 0, 1)[1]
  if not step then
    return now
  end
  local room = math.min(room_for(step), most)
  if room == 0 then
    return now + 1
  elseif interval_of(step) == 0 then
    local steps = steps_in_turn(turn, 0, room)
    end_turn(turn, steps)
    for i = 1, #steps do
      move(steps[i], QUEUED)
    end
    local may_be_more = #steps < room or room == PIECE -- in another round, or at another priority
    return may_be_more and now or now + 1
  end
  if not admitted_by(gate) then
    gate.admitted = step[ID] .. step[RUN].id
    end_turn(turn, {step})
  end
  move(step, QUEUED)
  return now + 1 -- another is tried then, in case this one never starts
end

local function read_gates()
  if has_read_gates then
    return
  end
  has_read_gates = true
  local overrides = redis.call('HGETALL', prefix .. 'caps')
  for i = 1, #overrides, 2 do
    caps[overrides[i]] = tonumber(overrides[i + 1])
  end
  local found = redis.call('HGETALL', prefix .. 'gates')
  for i = 1, #found, 2 do
    local ok, gate = pcall(read_gate, found[i], found[i + 1])
    if not ok then
      set_aside('the rate limit of ' .. found[i])
      gate = gate_of(found[i])
    end
    gates[gate.task] = gate
    local step_back = gate.written - now
    if step_back > 0 then
      gate.opens, gate.wake = gate.opens - step_back, gate.wake - step_back
      save_gate(gate)
    end
  end
end

-- Queues steps in place of the CAPPED ones that have stopped running.
local function refill()
  read_gates()
  for task, count in pairs(stopped) do
    local gate = gates[task]
    if gate and gate.wake < math.huge and gate.opens <= now then
      -- The look at `wake` finds room which came about in other ways, so it is not put off.
      gate.wake = gate.wake <= now and let_through(gate, PIECE) or math.min(gate.wake, let_through(gate, count))
      save_gate(gate)
    end
  end
end

local function open_gates()
  read_gates()
  for _, gate in pairs(gates) do
    if gate.wake <= now then
      gate.wake = let_through(gate, PIECE)
      save_gate(gate)
    end
    next_look = math.min(next_look, gate.wake)
  end
end

local function must_wait(step)
  return (interval_of(step) ~= 0 and gate_of(gate_name_of(step)).opens > now) or room_for(step) == 0
end

local function throttle(step)
  local gate = gate_of(gate_name_of(step))
  move(step, THROTTLED)
  if gate.opens <= now then -- it waits for the cap, which `refill` sees to
    if not gates[gate.task] or gate.wake == math.huge then
      gate.wake = now + 1
      save_gate(gate)
    end
    return
  end
  if gate.wake ~= gate.opens then
    gate.wake = gate.opens
    save_gate(gate)
  end
  set_timer(lane_of(step), gate.opens)
end

-- Closes the gate behind a step, and returns it. It gives its place to the one that was let through, whose turn it is.
local function pass_gate(step, may_swap)
  local gate = gate_of(gate_name_of(step))
  local admitted = admitted_by(gate)
  local is_alike = admitted and lane_of(admitted) == lane_of(step) and admitted[PRIORITY] == step[PRIORITY]
  if is_alike and cap_of(admitted) == cap_of(step) and (not may_swap or may_swap(admitted)) then
    step = admitted
  end
  gate.opens = now + interval_of(step)
  gate.wake, gate.admitted = gate.opens, ''
  save_gate(gate)
  set_timer(lane_of(step), gate.opens)
  return step
end
