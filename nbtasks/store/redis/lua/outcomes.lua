-- Saving how claims ended. See `layout.pack_outcomes` for what is read here.

local function log_notes(step, notes)
  local position, kind, data, progress = 1, nil, nil, nil
  while position <= #notes do
    kind, data, position = read('<BIc0', notes, position)
    log(step[RUN], kind, tonumber(step[ID], 16), data)
    progress = kind == PROGRESS and data or progress
  end
  return progress
end

-- Returns the head of the step's replacement, if it has one.
local function grow(step, growths)
  local run, number, replacement = step[RUN], tonumber(step[ID], 16), nil
  for position = 1, #growths, 16 do
    local first, size, head, target = read('<iiii', growths, position)
    local waiting = step_of(run, hex(target))
    waiting[WAITS] = waiting[WAITS] + 1
    change(waiting)
    if target == number then
      replacement = head
    else
      waiting[FLAGS] = bor(waiting[FLAGS], GREW)
    end
    run.total, run.open = run.total + size, run.open + size
    log(run, GROWN, target, cjson.encode({number, first, size, head}))
    add_chore(run, OPEN, first, first + size - 1)
  end
  return replacement
end

local function use_values(run, used)
  count_uses(run, sub(used, 1, 6 * NARROW))
  for first = 6 * NARROW + 1, #used, 6 * PIECE do
    add_chore(run, COUNT_USES, sub(used, first, first + 6 * PIECE - 1), 0)
  end
end

local function save_outcome(step, _, _, _, state, flags, lost, started, ended, delay, value, extras)
  local run, notes, used, growths, resend = step[RUN], '', '', '', ''
  if extras ~= '' then
    notes, used, growths, resend = read('<Ic0Ic0Ic0Ic0', extras)
    log_notes(step, notes)
  end
  if band(step[FLAGS], DOOMED) ~= 0 or ((state < SUCCESS or growths ~= '') and is_halted(run)) then
    return revoke(step)
  end
  if used ~= '' then
    use_values(run, used)
  end
  local replacement = growths ~= '' and grow(step, growths)
  step[FLAGS] = bor(step[FLAGS], flags)
  if state >= SUCCESS then
    run.fields['v' .. step[ID]], run.bytes = value, run.bytes + #value
    if started ~= 0 then
      step[STARTED_AT] = started
    end
    return finish(step, state, state == SUCCESS and NO_CAUSE or tonumber(step[ID], 16), ended ~= 0 and ended or now)
  end
  if resend ~= '' then
    step[PRIORITY], step[QUEUE], run.fields['d' .. step[ID]] = read('<isIc0', resend)
  end
  step[LOSSES] = step[LOSSES] + lost
  if state == WAITING then
    step[FLAGS], value = bor(step[FLAGS], REPLACED), tostring(replacement)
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
  local outcomes, which, position, count = {}, {}, 1, 0
  while position <= #packed do
    local outcome = {read(OUTCOME_FORMAT, packed, position)}
    count, position = count + 1, outcome[#outcome]
    outcomes[count], which[2 * count - 1], which[2 * count] = outcome, outcome[1], outcome[2]
  end
  load_across_runs(which)
  for id, run in pairs(runs) do
    if run and run.status == PAUSED then
      return id
    end
  end
  for i = 1, count do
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
    run.fields['v' .. id] = log_notes(step, take())
  end
end
