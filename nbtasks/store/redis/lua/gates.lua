-- Rate limits. A task's gate closes for one interval at each start, and its steps wait as THROTTLED meanwhile.
--
--   opens     when the next step may start
--   wake      when to queue the next THROTTLED step
--   override  replaces the steps' own interval, unless it is below zero
--   written   when it was last saved, which shows if the clock has gone back
--   admitted  the step and the run id of the one that was let through, until any starts
--
-- A record that `set_interval` wrote ends after the first three.

local gates = {}

local function gate_of(task)
  return gates[task] or {task = task, opens = 0, wake = 0, override = -1, written = 0, admitted = ''}
end

local function read_gate(task, record)
  local gate, rest = gate_of(task), nil
  gate.opens, gate.wake, gate.override, rest = read(GATE_FORMAT, record)
  if rest <= #record then
    gate.written, gate.admitted = read('<ds', record, rest)
  end
  return gate
end

local function save_gate(gate)
  gates[gate.task] = gate
  local record = pack(GATE_FORMAT, gate.opens, gate.wake, gate.override) .. pack('<ds', now, gate.admitted)
  call('HSET', prefix .. 'gates', gate.task, record)
end

local function interval_of(step)
  local gate = gates[step[TASK]]
  return gate and gate.override >= 0 and gate.override or step[INTERVAL]
end

-- The step that the gate let through, while that is waiting in its lane.
local function admitted_by(gate)
  local run = gate.admitted ~= '' and run_of(sub(gate.admitted, 7))
  local step = run and not is_halted(run) and step_of(run, sub(gate.admitted, 1, 6))
  return step and step[STATE] == QUEUED and step
end

-- Queues the step whose turn it is, and returns the gate's next `wake`. The step sets a better one when it starts.
local function let_through(gate)
  local key = 'throttled:' .. gate.task
  local turn = next_turn(key, THROTTLED)
  if not turn then
    return math.huge
  end
  local step = steps_in_turn(turn, 0, 1)[1]
  if not step then
    return now
  elseif interval_of(step) == 0 then
    for _, each in ipairs(steps_of(call('ZRANGE', prefix .. key, 0, PIECE - 1), key, THROTTLED)) do
      move(each, QUEUED)
    end
    return now
  end
  if not admitted_by(gate) then
    gate.admitted = step[ID] .. step[RUN].id
    end_turn(turn, {step})
  end
  move(step, QUEUED)
  return now + 1 -- another is tried then, in case this one never starts
end

local function open_gates()
  local found = call('HGETALL', prefix .. 'gates')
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
    if gate.wake <= now then
      gate.wake = let_through(gate)
      save_gate(gate)
    end
    next_look = min(next_look, gate.wake)
  end
end

local function must_wait(step)
  return interval_of(step) ~= 0 and gate_of(step[TASK]).opens > now
end

local function throttle(step)
  local gate = gate_of(step[TASK])
  move(step, THROTTLED)
  if gate.wake ~= gate.opens then
    gate.wake = gate.opens
    save_gate(gate)
  end
  set_timer(lane_of(step), gate.opens)
end

-- Closes the gate behind a step, and returns it. It gives its place to the one that was let through, whose turn it is.
local function pass_gate(step)
  local gate = gate_of(step[TASK])
  local admitted = admitted_by(gate)
  if admitted and lane_of(admitted) == lane_of(step) and admitted[PRIORITY] == step[PRIORITY] then
    step = admitted
  end
  gate.opens = now + interval_of(step)
  gate.wake, gate.admitted = gate.opens, ''
  save_gate(gate)
  set_timer(lane_of(step), gate.opens)
  return step
end
