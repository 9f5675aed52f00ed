-- Workers, their executors' leases, their mail, and what their broker is told.

function operations.heartbeat()
  local worker, info, deadline = take(), take(), now + take()
  call('HSET', prefix .. 'workers', worker, pack('<dd', now, deadline) .. info)
  for i = taken + 1, #ARGV do
    call('HSET', prefix .. 'leases', ARGV[i], deadline)
    call('HSETNX', prefix .. 'holds', ARGV[i], cmsgpack.pack('', {}, {}))
  end
end

function operations.workers()
  local found, workers = call('HGETALL', prefix .. 'workers'), {}
  for i = 1, #found, 2 do
    local ok, seen, deadline, rest = pcall(read, '<dd', found[i + 1])
    if ok and deadline > now then
      workers[#workers + 1] = {found[i], sub(found[i + 1], rest), tostring(now - seen)}
    end
  end
  return workers
end

function operations.leases()
  local only_expired, only_holder, leases = take() == '1', take(), {}
  local found = only_holder and {only_holder, call('HGET', prefix .. 'leases', only_holder)}
    or call('HGETALL', prefix .. 'leases')
  for i = 1, #found, 2 do
    local holder, expired = found[i], (tonumber(found[i + 1]) or 0) <= now
    local hold = (expired or not only_expired) and hold_of(holder)
    if hold then
      leases[#leases + 1] = {holder, expired, describe(held_steps(holder, hold))}
    end
  end
  return leases
end

function operations.retire()
  local name = take()
  local hold = hold_of(name)
  call('HDEL', prefix .. 'workers', name)
  if hold and not held_steps(name, hold)[1] then
    end_idling(hold)
    call('HDEL', prefix .. 'holds', name)
    call('HDEL', prefix .. 'leases', name)
    for _, lane in ipairs(hold.lanes) do
      stirred[lane] = true -- it may have been rung for work that it never took
      if call('GET', prefix .. 'timekeeper:' .. lane) == hold.bell then
        timers[lane] = false
      end
    end
  end
end

function operations.post()
  local box = take()
  call('RPUSH', prefix .. 'mail:' .. box, take())
  call('EXPIRE', prefix .. 'mail:' .. box, PATIENCE)
  ring(prefix .. 'mail-bell:' .. box)
end

function operations.collect()
  local box = take()
  local messages = call('LRANGE', prefix .. 'mail:' .. box, 0, -1)
  call('DEL', prefix .. 'mail:' .. box, prefix .. 'mail-bell:' .. box)
  return messages
end

-- The seconds until more will be queued, and then each queue with its first ticket.
function operations.ready()
  local due = tonumber(call('ZRANGE', prefix .. 'delayed', 0, 0, 'WITHSCORES')[2]) or math.huge
  for _, gate in ipairs(call('HVALS', prefix .. 'gates')) do
    local ok, _, wake = pcall(read, GATE_FORMAT, gate)
    due = min(due, ok and wake or 0)
  end
  local found = {tostring(has_chores() == 1 and 0 or math.max(due - now, 0))}
  for _, queue in ipairs(call('HKEYS', prefix .. 'depths:')) do
    local ticket = call('ZRANGE', prefix .. 'lane:' .. queue, 0, 0)[1]
    found[#found + 1] = ticket and {queue, ticket}
  end
  return found
end
