-- Saving how claims ended. See `layout.pack_outcomes` for what is read here.

-- Returns the latest progress among them, if there is any.
local function log_notes(step, notes)
  local progress
  for _, note in ipairs(notes) do
    local kind, data = unpack(note)
    log(step[RUN], kind, tonumber(step[ID], 16), data)
    if kind == PROGRESS then
      progress = data
    end
  end
  return progress
end

-- Returns the head of the step's replacement, if it has one.
local function grow(step, growths)
  local run, number, replacement = step[RUN], tonumber(step[ID], 16), nil
  for _, growth in ipairs(growths) do
    local first, size, head, target = unpack(growth)
    local waiting = step_of(run, hex(target))
    waiting[WAITS] = waiting[WAITS] + 1
    change(waiting)
    if target == number then
      replacement = head
    else
      waiting[FLAGS] = bit.bor(waiting[FLAGS], GREW)
    end
    run.total, run.open = run.total + size, run.open + size
    log(run, GROWN, target, cjson.encode({number, first, size, head}))
    defer(run, OPEN, first, first + size - 1)
  end
  return replacement
end

local function use_values(run, used)
  count_uses(run, string.sub(used, 1, 6 * NARROW))
  for first = 6 * NARROW + 1, #used, 6 * PIECE do
    defer(run, COUNT_USES, string.sub(used, first, first + 6 * PIECE - 1), 0)
  end
end

local function save_outcome(step, _run, _id, _token, state, flags, lost, started, ended, delay, value, extras)
  local run, grows, replacement = step[RUN], extras and extras.growths[1], nil
  if extras then
    log_notes(step, extras.notes)
  end
  if bit.band(step[FLAGS], DOOMED + TO_PRUNE) ~= 0 or ((state < SUCCESS or grows) and is_halted(run)) then
    return (bit.band(step[FLAGS], TO_PRUNE) ~= 0 and prune or revoke)(step)
  end
  if extras then
    use_values(run, extras.used)
    replacement = grow(step, extras.growths)
  end
  step[FLAGS] = bit.bor(step[FLAGS], flags)
  if state >= SUCCESS then
    run.fields['v' .. step[ID]], run.bytes = value, run.bytes + #value
    if started ~= 0 then
      step[STARTED_AT] = started
    end
    local cause = state == SUCCESS and NO_CAUSE or tonumber(step[ID], 16)
    if bit.band(flags, IGNORED) ~= 0 then
      cause = -cause - 1
    end
    return finish(step, state, cause, ended ~= 0 and ended or now)
  end
  if extras and extras.resend then
    step[PRIORITY], step[QUEUE], run.fields['d' .. step[ID]] = unpack(extras.resend)
    run.fields['w' .. step[ID]] = extras.needs
  end
  if lost then
    step[LOSSES] = step[LOSSES] + 1
  end
  if state == WAITING then
    step[FLAGS], value = bit.bor(step[FLAGS], REPLACED), tostring(replacement)
    move(step, WAITING)
  elseif state == DELAYED then
    step[RETRIES] = step[RETRIES] + 1
    enqueue(step, now + delay)
  else
    step[OWNER], value = run.owner, ''
    move(step, QUEUED)
  end
  run.fields['v' .. step[ID]] = value
end

-- Saves none and returns the run's id if one belongs to a paused run.
local function save_outcomes(packed)
  local outcomes, which = cmsgpack.unpack(packed), {}
  for i = 1, #outcomes do
    which[2 * i - 1], which[2 * i] = outcomes[i][1], outcomes[i][2]
  end
  load_across_runs(which)
  for id, run in pairs(runs) do
    if run and run.status == PAUSED then
      return id
    end
  end
  for i = 1, #outcomes do
    local outcome = outcomes[i]
    local step = runs[outcome[1]] and runs[outcome[1]].steps[outcome[2]]
    if step and step[STATE] == STARTED and step[TOKEN] == outcome[3] then
      save_outcome(step, unpack(outcome))
    end
  end
  release()
end

function operations.report()
  local run, id, token = run_of(take()), take(), tonumber(take())
  local step = run and step_of(run, id)
  if step and step[STATE] == STARTED and step[TOKEN] == token then
    run.fields['v' .. id] = log_notes(step, cmsgpack.unpack(take()))
  end
end
