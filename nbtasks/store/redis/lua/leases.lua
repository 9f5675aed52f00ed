-- Workers and their executors' leases. finish_and_claim.lua has the claiming.

function operations.heartbeat()
  local worker, info, deadline = take(), take(), now + take()
  redis.call('HSET', prefix .. 'workers', worker, struct.pack('<dd', now, deadline) .. info)
  for i = taken + 1, #ARGV do
    redis.call('HSET', prefix .. 'leases', ARGV[i], deadline)
    redis.call('HSETNX', prefix .. 'holds', ARGV[i], cmsgpack.pack('', {}, {}))
  end
end

function operations.workers()
  local found, workers = redis.call('HGETALL', prefix .. 'workers'), {}
  for i = 1, #found, 2 do
    local ok, seen, deadline, rest = pcall(struct.unpack, '<dd', found[i + 1])
    if ok and deadline > now then
      workers[#workers + 1] = {found[i], string.sub(found[i + 1], rest), tostring(now - seen)}
    end
  end
  return workers
end

function operations.leases()
  local only_expired, only_holder, leases = take() == '1', take(), {}
  local found = only_holder and {only_holder, redis.call('HGET', prefix .. 'leases', only_holder)}
    or redis.call('HGETALL', prefix .. 'leases')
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
  redis.call('HDEL', prefix .. 'workers', name)
  if hold and not held_steps(name, hold)[1] then
    end_idling(hold)
    redis.call('HDEL', prefix .. 'holds', name)
    redis.call('HDEL', prefix .. 'leases', name)
    for _, lane in ipairs(hold.lanes) do
      lanes_to_wake[lane] = true -- it may have been woken for work that it never took
      if redis.call('GET', prefix .. 'timekeeper:' .. lane) == hold.waiter then
        timers[lane] = false
      end
    end
  end
end
