//! Gives snow the AES-GCM of graviola, which is about four times as fast as its own and gives the
//! same bytes. On a processor that graviola does not support, snow uses its own.

use graviola::aead::AesGcm;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};

use crate::TAG_BYTES;

pub(crate) struct Resolver;

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        DefaultResolver.resolve_rng()
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        if *choice == CipherChoice::AESGCM && graviola::util::is_cpu_supported() {
            Some(Box::new(FastAesGcm(None)))
        } else {
            DefaultResolver.resolve_cipher(choice)
        }
    }
}

struct FastAesGcm(Option<AesGcm>);

impl FastAesGcm {
    fn key(&self) -> &AesGcm {
        self.0.as_ref().expect("snow sets a key before it uses a cipher")
    }
}

impl Cipher for FastAesGcm {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; 32]) {
        self.0 = Some(AesGcm::new(key));
    }

    fn encrypt(&self, count: u64, authtext: &[u8], plaintext: &[u8], out: &mut [u8]) -> usize {
        let out = &mut out[..plaintext.len() + TAG_BYTES];
        let (text, tag) = out.split_last_chunk_mut().expect("the tag has been counted");
        text.copy_from_slice(plaintext);
        self.key().encrypt(&nonce(count), authtext, text, tag);
        out.len()
    }

    fn decrypt(
        &self,
        count: u64,
        authtext: &[u8],
        ciphertext: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        let (text, tag) = ciphertext.split_last_chunk::<TAG_BYTES>().ok_or(snow::Error::Decrypt)?;
        let out = &mut out[..text.len()];
        out.copy_from_slice(text);
        self.key().decrypt(&nonce(count), authtext, out, tag).map_err(|_| snow::Error::Decrypt)?;
        Ok(text.len())
    }
}

/// Noise's nonce for AES-GCM: 32 zero bits, and then the count in big-endian order.
fn nonce(count: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&count.to_be_bytes());
    nonce
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ciphers_give_the_same_bytes_also_after_a_new_key() {
        let mut ciphers = [&Resolver as &dyn CryptoResolver, &DefaultResolver]
            .map(|resolver| resolver.resolve_cipher(&CipherChoice::AESGCM).unwrap());
        ciphers.iter_mut().for_each(|cipher| cipher.set(&[7; 32]));
        for length in [0, 1, 15, 16, 255, 4097, 32768] {
            let text: Vec<_> = (0..length).map(|_| fastrand::u8(..)).collect();
            let count = fastrand::u64(..u64::MAX);
            let [fast, portable] = ciphers.each_ref().map(|cipher| {
                let mut sealed = vec![0; length + TAG_BYTES];
                assert_eq!(cipher.encrypt(count, b"ad", &text, &mut sealed), sealed.len());
                sealed
            });
            assert_eq!(fast, portable);
            let mut opened = vec![0; length];
            assert_eq!(ciphers[0].decrypt(count, b"ad", &portable, &mut opened), Ok(length));
            assert_eq!(opened, text);
            assert!(ciphers[0].decrypt(count ^ 1, b"ad", &portable, &mut opened).is_err());
            ciphers.iter_mut().for_each(|cipher| cipher.rekey());
        }
    }
}
