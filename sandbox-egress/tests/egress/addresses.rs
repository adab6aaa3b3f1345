use sandbox_egress::{Blocked, check_address, check_host};

/// The verdicts without and with the opt-in.
fn check(addresses: &str, expected: (bool, bool)) {
    for text in addresses.split_whitespace() {
        let ip = text.parse().unwrap();
        assert_eq!((check_address(ip, false).is_ok(), check_address(ip, true).is_ok()), expected, "{text}");
    }
}

#[test]
fn public_addresses_pass() {
    check("9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255", (true, true));
    check("169.253.255.255 169.255.0.0 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1 2002:b00:1::1", (true, true));
}

#[test]
fn private_addresses_need_the_opt_in() {
    check("10.0.0.1 127.0.0.1 127.255.0.9 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.1 198.19.0.1", (false, true));
    check("::1 fc00::1 fd12::1 fec0::1 2001:db8::1 ::ffff:127.0.0.1 64:ff9b::10.0.0.1 2002:7f00:1::", (false, true));
}

#[test]
fn metadata_and_link_local_addresses_are_never_allowed() {
    check("169.254.169.254 169.254.0.1 100.100.100.200 168.63.129.16 192.0.0.192", (false, false));
    check("0.0.0.0 0.1.2.3 224.0.0.1 255.255.255.255 :: fe80::1 febf::1 ff02::1", (false, false));
    check("fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe", (false, false));
}

#[test]
fn an_ipv4_address_inside_an_ipv6_one_is_judged_too() {
    check("::ffff:169.254.169.254 ::169.254.169.254 ::ffff:0:a9fe:a9fe 64:ff9b::a9fe:a9fe", (false, false));
    check("64:ff9b:1::a9fe:a9fe 2002:a9fe:a9fe::1 2001:0:1:2:3:4:5601:5601", (false, false));
}

#[test]
fn every_spelling_of_an_address_is_read() {
    let metadata = Err(Blocked::Forbidden([169, 254, 169, 254].into()));
    for host in ["169.254.169.254.", "2852039166", "0xA9FEA9FE", "0251.0376.0251.0376", "169.254.43518", "169.0xfea9fe"]
    {
        assert_eq!(check_host(host, true), metadata, "{host}");
    }
    assert!(matches!(check_host("[::1]", false), Err(Blocked::Private(_))));
    assert_eq!(check_host("Metadata.Google.Internal.", true), Err(Blocked::MetadataName));
    for name in ["example.com", "1.2.3.4.5", "0x", "256.0.0.1", "10.example", ""] {
        assert_eq!(check_host(name, false), Ok(()), "{name}");
    }
}
