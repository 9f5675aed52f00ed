-- Mail, for remote control.

function operations.post()
  local box = take()
  redis.call('RPUSH', prefix .. 'mail:' .. box, take())
  redis.call('EXPIRE', prefix .. 'mail:' .. box, GRACE_PERIOD)
  wake(prefix .. 'mail-bell:' .. box)
end

function operations.collect()
  local box = take()
  local messages = redis.call('LRANGE', prefix .. 'mail:' .. box, 0, -1)
  redis.call('DEL', prefix .. 'mail:' .. box, prefix .. 'mail-bell:' .. box)
  return messages
end
